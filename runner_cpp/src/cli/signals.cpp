#include "cli/signals.h"

#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <initializer_list>

namespace qnn_llama {
namespace {

// Blocking signals would not do, since QNN's threads would then get them.
std::atomic<qnn_llama_session*> running{nullptr};
std::atomic<bool> writing{false}, ctrl_c{false};
std::atomic<int> fatal{0};

void quit(int number) {
  if (number == SIGINT) _exit(128 + SIGINT);
  signal(number, SIG_DFL);
  raise(number);
}

void on_signal(int number) {
  if (number == SIGINT && !ctrl_c.exchange(true) && running) {
    qnn_llama_cancel(running);
    constexpr char kNote[] = "\nstopping after this step; Ctrl-C again quits now\n";
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kNote, sizeof kNote - 1);
    return;
  }
  fatal = number;
  if (!writing) quit(number);
}

}  // namespace

void handle_signals() {
  signal(SIGINT, on_signal);
  for (const int number : {SIGTERM, SIGHUP}) {
    if (signal(number, on_signal) == SIG_IGN) signal(number, SIG_IGN);  // as under nohup
  }
  // These become errors of write().
  signal(SIGPIPE, SIG_IGN);
  signal(SIGXFSZ, SIG_IGN);
}

bool interrupted() { return ctrl_c; }

void quit_for_closed_pipe() { on_signal(SIGPIPE); }

Running::Running(qnn_llama_session* session) { running = session; }
Running::~Running() { running = nullptr; }

Writing::Writing() { writing = true; }
Writing::~Writing() {
  writing = false;
  if (fatal) quit(fatal);
}

}  // namespace qnn_llama
