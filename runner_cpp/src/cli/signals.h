// How the command ends on Ctrl-C, SIGTERM and SIGHUP.
//
// The first Ctrl-C ends the turn after its step, which keeps the reply and the saved conversation.
// Outside a turn, the second time, or on another signal, only a file being written is waited for.
#pragma once

#include "qnn_llama.h"

namespace qnn_llama {

void handle_signals();
// Whether Ctrl-C has been pressed.
bool interrupted();
// Ends the process by SIGPIPE, after any file that is being written. Safe in any thread.
void quit_for_closed_pipe();

// While one lives, Ctrl-C cancels this session's turn.
struct Running {
  explicit Running(qnn_llama_session* session);
  ~Running();
};

// While one lives, a signal that ends the process waits, so that it leaves no half-written file.
struct Writing {
  Writing();
  ~Writing();
};

}  // namespace qnn_llama
