// QNN and the delegate print straight to descriptors 1 and 2 while graphs load and unload, whatever
// their log level.
#pragma once

#include <string>

namespace qnn_llama {

// While it lives, all that the process prints goes to memory instead, unless `capture` is false.
class CapturedOutput {
 public:
  explicit CapturedOutput(bool capture);
  CapturedOutput(const CapturedOutput&) = delete;
  CapturedOutput& operator=(const CapturedOutput&) = delete;
  ~CapturedOutput();

  // The first few errors printed so far, each after a line break.
  std::string errors() const;

 private:
  int log_ = -1;
  int originals_[2] = {-1, -1};
};

}  // namespace qnn_llama
