#include "cli/request_lines.h"

#include <mutex>
#include <thread>
#include <utility>

#include "cli/text_reader.h"

namespace qnn_llama {

struct RequestLines::Shared {
  std::optional<std::string> read() {
    while (std::optional<std::string> line = input.line()) {
      if (*line == "cancel") {
        const std::lock_guard<std::mutex> lock(mutex);
        qnn_llama_cancel(session);
        cancelled = true;
      } else if (!is_blank(*line)) {
        return line;
      }
    }
    return std::nullopt;
  }

  TextReader input{"-"};
  std::mutex mutex;
  qnn_llama_session* session;  // null once it may be closed
  bool cancelled = false;
};

RequestLines::RequestLines(qnn_llama_session* session) : shared_(std::make_shared<Shared>()) {
  shared_->session = session;
}

RequestLines::~RequestLines() {
  const std::lock_guard<std::mutex> lock(shared_->mutex);
  shared_->session = nullptr;
}

std::optional<std::string> RequestLines::next() {
  std::optional<std::string> line = ahead_.valid() ? ahead_.get() : shared_->read();
  if (!line) return line;
  // A cancel that came after its reply would wait for the next. An empty request uses it up.
  if (std::exchange(shared_->cancelled, false)) {
    qnn_llama_chat(shared_->session, "", 0, nullptr, nullptr, nullptr);
  }
  std::packaged_task<std::optional<std::string>()> task(
      [shared = shared_] { return shared->read(); });
  ahead_ = task.get_future();
  std::thread(std::move(task)).detach();
  return line;
}

}  // namespace qnn_llama
