// The public functions. No exception leaves them.
#include <atomic>
#include <random>

#include "backend/htp_program.h"
#include "backend/qnn_libraries.h"
#include "base/error.h"
#include "qnn_llama.h"
#include "session/session.h"

using qnn_llama::Code;
using qnn_llama::Error;

struct qnn_llama_session : qnn_llama::Session {
  using Session::Session;
  std::atomic<bool> busy{false};
};

namespace {

thread_local std::string last_error;

qnn_llama_status fail(Code code, const char* message) {
  try {
    last_error = message;
  } catch (const std::bad_alloc&) {
    last_error.clear();
  }
  return static_cast<qnn_llama_status>(code);
}

template <typename Action>
qnn_llama_status guarded(std::initializer_list<const void*> required, Action action) {
  for (const void* pointer : required) {
    if (!pointer) return fail(Code::kInvalidArgument, "a required argument is NULL");
  }
  try {
    action();
    return QNN_LLAMA_OK;
  } catch (const Error& error) {
    return fail(error.code(), error.what());
  } catch (const std::bad_alloc&) {
    return fail(Code::kOutOfMemory,
                "out of memory\n  fix: close other sessions, or export with a smaller --context");
  } catch (const std::exception& error) {
    return fail(Code::kInternal, error.what());
  }
}

// For calls that use the session's state. One from a callback or a second thread is refused.
template <typename Action>
qnn_llama_status exclusive(qnn_llama_session* session, const void* argument, Action action) {
  if (session && session->busy.exchange(true)) {
    return fail(Code::kInvalidArgument,
                "the session is in another call\n  fix: give each thread a session of its own");
  }
  const qnn_llama_status status = guarded({session, argument}, action);
  if (session) session->busy = false;
  return status;
}

}  // namespace

const char* qnn_llama_last_error(void) { return last_error.c_str(); }

qnn_llama_status qnn_llama_open(const char* path, const qnn_llama_options* given,
                                qnn_llama_session** session) {
  if (session) *session = nullptr;
  return guarded({path, session}, [&] {
    const qnn_llama_options options = given ? *given : qnn_llama_options{};
    auto model = std::make_unique<const qnn_llama::Model>(path, !options.no_checksum);
    auto program = options.tokenize_only ? nullptr : qnn_llama::open_program(*model, options);
    *session = new qnn_llama_session(std::move(model), std::move(program), options);
  });
}

void qnn_llama_close(qnn_llama_session* session) { delete session; }

qnn_llama_status qnn_llama_get_info(const qnn_llama_session* session, qnn_llama_info* info) {
  return guarded({session, info}, [&] {
    *info = {session->context(), session->model().manifest.logits.count, session->chat(),
             qnn_llama::kEmulated};
  });
}

qnn_llama_status qnn_llama_request_init(const qnn_llama_session* session,
                                        qnn_llama_request* request) {
  return guarded({session, request}, [&] {
    *request = {};
    request->max_tokens = -1;
    request->sampling = session->model().manifest.sampling;
    request->sampling.seed = std::random_device()();
  });
}

qnn_llama_status qnn_llama_generate(qnn_llama_session* session, const qnn_llama_request* request,
                                    qnn_llama_reply* reply) {
  return exclusive(session, request, [&] {
    const qnn_llama_reply result = session->generate(*request);
    if (reply) *reply = result;
  });
}

void qnn_llama_cancel(qnn_llama_session* session) {
  if (session) session->cancel();
}

qnn_llama_status qnn_llama_reset(qnn_llama_session* session) {
  return exclusive(session, session, [&] { session->reset(); });
}

qnn_llama_status qnn_llama_save(qnn_llama_session* session, const char* path) {
  return exclusive(session, path, [&] { session->save(path); });
}

qnn_llama_status qnn_llama_restore(qnn_llama_session* session, const char* path) {
  return exclusive(session, path, [&] { session->restore(path); });
}

const char* qnn_llama_stop_reason_name(qnn_llama_stop_reason reason) {
  static constexpr const char* kNames[] = {"stop_id", "stop_string", "max_tokens", "context_full",
                                           "cancelled"};
  return size_t(reason) < std::size(kNames) ? kNames[reason] : "unknown";
}
