// The requests on standard input, and the lines that cancel them.
#pragma once

#include <future>
#include <memory>
#include <optional>
#include <string>

#include "qnn_llama.h"

namespace qnn_llama {

// A thread reads ahead as far as the next request, so that it sees a line "cancel" during a reply.
// That line ends the reply to the request before it, and never a later one.
class RequestLines {
 public:
  explicit RequestLines(qnn_llama_session* session);
  ~RequestLines();

  // The next request, once the one before is answered; nothing at the end of the input. Throws as
  // TextReader::line() does.
  std::optional<std::string> next();

 private:
  struct Shared;

  // The thread may wait for input for ever, so it is detached, and outlives this object.
  const std::shared_ptr<Shared> shared_;
  std::future<std::optional<std::string>> ahead_;
};

}  // namespace qnn_llama
