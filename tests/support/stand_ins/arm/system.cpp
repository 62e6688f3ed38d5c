// Passes calls on to the real libQnnSystem.so in STAND_IN_SYSTEM, and can spoil their answers.
#include <dlfcn.h>

#include "stand_in.h"

namespace {

using Status = uint64_t;
const char* real;
struct Readers {
  int count = 0;
  ~Readers() { require(count == 0, "all readers are freed"); }
} readers;

Status create(void** reader) {
  if (fails("systemContextCreate")) return 1002;
  ++readers.count;
  return at<Status (*)(void**)>(real, 32)(reader);
}

void spoil(const char* name, void* version) {
  if (fails(name)) *static_cast<uint32_t*>(version) = 77;
}

Status describe(void* reader, const void* binary, uint64_t bytes, void** info) {
  if (fails("systemContextGetMetaData")) return 30002;
  const Status status = at<decltype(&describe)>(real, 48)(reader, binary, bytes, info);
  void* graph = at<void*>(*info, 104);
  spoil("version_of_Qnn_Tensor_t", at<void*>(graph, 24));
  spoil("version_of_QnnHtpSystemContext_GraphBlobInfo_t", at<void*>(graph, 72));
  spoil("version_of_QnnSystemContext_GraphInfo_t", graph);
  spoil("version_of_QnnSystemContext_BinaryInfo_t", *info);
  return status;
}

Status release(void* reader) {
  --readers.count;
  at<Status (*)(void*)>(real, 56)(reader);
  return fails("systemContextFree");
}

}  // namespace

EXPORTED Status QnnSystemInterface_getProviders(const void*** providers, uint32_t* count) {
  if (fails("systemGetProviders")) return 1002;
  void* entry = dlsym(dlopen(std::getenv("STAND_IN_SYSTEM"), RTLD_NOW), __func__);
  reinterpret_cast<Status (*)(const void***, uint32_t*)>(entry)(providers, count);
  real = static_cast<const char*>(**providers);
  static void* table[8];
  static const void* list[] = {table};
  std::memcpy(table, real, 32);
  table[4] = reinterpret_cast<void*>(create);
  table[6] = reinterpret_cast<void*>(describe);
  table[7] = reinterpret_cast<void*>(release);
  spoil("version_of_QnnSystemInterface_t", &table[2]);
  *providers = list;
  return 0;
}
