// Android's memory that the CPU and the NPU share, so that no tensor is copied for a call.
#pragma once

#include <map>
#include <new>

#include "backend/delegate_lock.h"
#include "engine/program.h"

// The delegate exports these, but installs no header. Off Android the first one crashes.
extern "C" {
void* QnnExecuTorchAllocCustomMem(size_t bytes, size_t alignment);
void QnnExecuTorchAddCustomMemTensorAddr(void* tensor, void* block);
void QnnExecuTorchFreeCustomMem(void* block);
}

namespace qnn_llama {

// QNN keeps a tensor registered for as long as its graph lives. So a closed session's block is not
// freed before the graphs are, but kept for the next session.
class SharedAllocator final : public Allocator {
 public:
  ~SharedAllocator() override {
    const auto lock = lock_delegate();
    for (const auto& [bytes, block] : idle_) QnnExecuTorchFreeCustomMem(block);
  }

  std::shared_ptr<char> allocate(size_t bytes) override {
    const auto lock = lock_delegate();
    const auto idle = idle_.extract(bytes);
    void* block = idle ? idle.mapped() : QnnExecuTorchAllocCustomMem(bytes, kAlignment);
    if (!block) throw std::bad_alloc();
    return {static_cast<char*>(block), [this, bytes](char* released) {
              const auto lock = lock_delegate();
              idle_.emplace(bytes, released);
            }};
  }

  void declare_tensor(char* block, char* tensor) override {
    const auto lock = lock_delegate();
    QnnExecuTorchAddCustomMemTensorAddr(tensor, block);
  }

 private:
  std::multimap<size_t, void*> idle_;
};

}  // namespace qnn_llama
