// Stands in for libcdsprpc.so. Its memory is a file, as a DMA buffer is, so the stand-in for HTP
// reaches it only through the descriptor and offset that the runner registers.
#include <sys/mman.h>

#include <map>

#include "stand_in.h"

namespace {

struct Block {
  int descriptor, bytes;
};

struct Blocks : std::map<void*, Block> {
  ~Blocks() { require(empty(), "all shared memory is freed"); }
} blocks;

}  // namespace

EXPORTED void* rpcmem_alloc(int heap, uint32_t flags, int bytes) {
  require(bytes > 0, "a block is under 2 GiB");
  if (fails("rpcmem_alloc", heap, flags)) return nullptr;
  const int descriptor = memfd_create("rpcmem", MFD_CLOEXEC);
  require(ftruncate(descriptor, bytes) == 0, "there is memory");
  // With this fault the CPU and the NPU never see what the other has written.
  const char* fault = std::getenv("STAND_IN_FAULT");
  const int sharing = fault && std::strcmp(fault, "shared_memory") == 0 ? MAP_PRIVATE : MAP_SHARED;
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, sharing, descriptor, 0);
  std::memset(data, 0xA5, bytes);  // nothing promises zeros
  blocks[data] = {descriptor, bytes};
  return data;
}

EXPORTED int rpcmem_to_fd(void* data) {
  require(blocks.count(data), "a descriptor is asked of a block's start");
  return fails("rpcmem_to_fd") ? -1 : blocks[data].descriptor;
}

EXPORTED void rpcmem_free(void* data) {
  require(blocks.count(data), "only a block is freed, and only once");
  fails("rpcmem_free");
  munmap(data, blocks[data].bytes);
  require(ftruncate(blocks[data].descriptor, 0) == 0, "a freed block is empty");
  close(blocks[data].descriptor);
  blocks.erase(data);
}
