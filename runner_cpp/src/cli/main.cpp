// qnn_llama_runner: a front end that uses only the public C API.
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <exception>
#include <iomanip>
#include <iostream>
#include <memory>
#include <utility>

#include "base/bytes.h"
#include "base/error.h"
#include "base/json.h"
#include "base/os.h"
#include "base/printable.h"
#include "cli/flags.h"
#include "cli/heartbeat.h"
#include "cli/npy_writer.h"
#include "cli/outputs.h"
#include "cli/replies.h"
#include "cli/report.h"
#include "cli/request_lines.h"
#include "cli/requests.h"
#include "cli/signals.h"
#include "cli/text_reader.h"
#include "qnn_llama.h"

namespace qnn_llama {
namespace {

constexpr int kFailed = 1, kBadUsage = 2, kInterrupted = 130, kClosedPipe = 141;

constexpr char kOnEmulator[] = " on the HTP emulator, whose speed says nothing of a device";
constexpr char kChatHelp[] =
    "/reset  start a new conversation, with the same system prompt\n"
    "/exit   end the chat, as Ctrl-D does\n"
    "/help   show this; any other line is a message\n";

struct ClosedPipe {};

void tell(const char* kind, std::string_view message) {
  std::cerr << kind << ": " << printable(message) << "\n";
}

void check(qnn_llama_status status) {
  if (status != QNN_LLAMA_OK) throw Error(static_cast<Code>(status), qnn_llama_last_error());
}

void print(std::string_view text) {
  const size_t written = std::fwrite(text.data(), 1, text.size(), stdout);
  if (written == text.size() && std::fflush(stdout) == 0) return;
  if (os::wrote_to_closed_pipe()) throw ClosedPipe();
  throw Error(Code::kIo, cat("cannot write the output: ", std::strerror(errno)));
}

void print_prompt_ids(const Json& ids) { print(Json::object({{"prompt_ids", ids}}).text() + "\n"); }

class Command {
 public:
  explicit Command(const Flags& flags) : flags_(flags) {
    const auto start = std::chrono::steady_clock::now();
    qnn_llama_session* session = nullptr;
    check(qnn_llama_open(flags.model.c_str(), &flags.options, &session));
    session_.reset(session);
    check(qnn_llama_get_info(session, &info_));
    if (!flags.restore.empty()) check(qnn_llama_restore(session, flags.restore.c_str()));
    load_ms_ =
        (std::chrono::steady_clock::now() - start) / std::chrono::duration<double, std::milli>(1);
    if (!flags.options.tokenize_only) {
      std::cerr << cat("loaded in ", std::fixed, std::setprecision(2), load_ms_ / 1000, " s",
                       info_.emulated ? kOnEmulator : "", "\n");
    }
    tell_new_notes();
  }

  void run() {
    if (flags_.has_requests()) return answer_requests();
    for (const Prompt& prompt : flags_.prompts) {
      if (!interrupted()) turn(&prompt);
    }
    const bool only_saving = !flags_.save.empty() && os::input_is_terminal();
    if (flags_.chat || (flags_.prompts.empty() && !only_saving)) read_turns();
    if (turns_ > 0) return;
    if (!flags_.save.empty()) return turn(nullptr);
    if (flags_.chat || os::input_is_terminal()) return;
    throw Error(Code::kInvalidArgument, "there is no prompt",
                "give --prompt TEXT, or lines on standard input");
  }

 private:
  void tell_new_notes() {
    check(qnn_llama_get_info(session_.get(), &info_));
    const std::string all = info_.notes;
    std::istringstream notes(all.substr(std::exchange(notes_told_, all.size())));
    for (std::string note; std::getline(notes, note);) tell("note", note);
  }

  void read_turns() {
    const bool terminal = os::input_is_terminal();
    if (terminal)
      std::cerr << (flags_.chat ? "Type a message, or /help.\n" : "Type a message; Ctrl-D ends.\n");
    for (TextReader input("-"); !interrupted();) {
      if (terminal) std::cerr << "> ";
      try {
        const std::optional<std::string> line = input.line();
        if (!line) break;
        std::string command;
        if (flags_.chat) command = line->substr(0, line->find_last_not_of(" \t") + 1);
        if (command == "/exit") break;
        if (command == "/help") {
          std::cerr << kChatHelp;
        } else if (command == "/reset") {
          check(qnn_llama_reset(session_.get()));
          std::cerr << "This is a new conversation.\n";
        } else if (!is_blank(*line)) {
          const Prompt prompt{*line, {}};
          turn(&prompt);
        }
      } catch (const Error& error) {
        // One message that is too long, or is not UTF-8, should not cost a user the conversation.
        if (!terminal || (error.code() != Code::kTooLong && error.code() != Code::kBadFile)) throw;
        tell("error", error.what());
      }
    }
  }

  // With no prompt, only reads the system prompt into the cache.
  void turn(const Prompt* prompt) {
    ++turns_;
    if (!flags_.dump_logits.empty()) logits_.emplace(flags_.dump_logits, info_.logit_count);
    const qnn_llama_request request = make_request(prompt);
    const Running guard(session_.get());
    qnn_llama_reply reply;
    check(qnn_llama_generate(session_.get(), &request, &reply));
    tell_new_notes();
    if (flags_.options.tokenize_only) {
      return print_prompt_ids(Json::array(reply.prompt_ids, reply.prompt_ids + reply.prompt_count));
    }
    write_files(reply, /*answered=*/prompt);
    if (prompt) {
      attempt(
          [&] { print(flags_.json ? turn_json(reply, load_ms_, request.sampling.seed) : "\n"); });
    }
    if (failure_) std::rethrow_exception(failure_);
    std::cerr << turn_summary(reply, info_);
  }

  // Each line gets an answer or an error line, so that a program can pair them up.
  void answer_requests() {
    for (const std::string& request : flags_.requests) {
      if (!interrupted()) answer(request);
    }
    if (!flags_.request_lines) return;
    int refused = 0;
    for (RequestLines input(session_.get()); !interrupted();) {
      try {
        const std::optional<std::string> line = input.next();
        if (!line) break;
        answer(*line);
      } catch (const Error& error) {
        if (failure_) throw;  // in writing, after the answer
        print(error_line(error));
        if (!is_bad_input(error)) throw;
        tell("error", error.what());
        ++refused;
      }
    }
    if (refused) throw Error(Code::kInvalidArgument, cat(refused, " request(s) were refused"));
  }

  void answer(const std::string& given) {
    const FlaggedRequest request(given, flags_);
    const bool runs = !flags_.options.tokenize_only;
    const qnn_llama_text_callback on_chunk = [](void* user, const char* json, size_t size) {
      auto& self = *static_cast<Command*>(user);
      return self.attempt([&] { self.print_chunk({json, size}); });
    };
    const Running guard(session_.get());
    const char* json = nullptr;
    check(qnn_llama_chat(session_.get(), request.text.data(), request.text.size(),
                         runs && (request.stream || !flags_.json) ? on_chunk : nullptr, this,
                         &json));
    end_reasoning();
    tell_new_notes();
    // A list is not parsed, since it may hold millions of numbers.
    if (starts_with(json, R"({"object":"list")")) return print_list(json);
    const Json completion = Json::parse(json);
    if (!runs) return print_prompt_ids(completion["runner"]["prompt_ids"]);
    if (completion.find("count")) return print(cat(json, "\n"));
    const PlainReply plain = PlainReply::of(completion);
    const std::string text = plain.content + plain.calls;
    qnn_llama_reply reply = counts_of(completion);
    reply.text = text.data();
    reply.text_size = text.size();
    write_files(reply, /*answered=*/true);
    attempt([&] { print((flags_.json ? json : plain.calls) + "\n"); });
    if (failure_) std::rethrow_exception(failure_);
    std::cerr << turn_summary(reply, info_);
  }

  // Of embeddings or of scores, which have no plainer form.
  void print_list(const char* json) {
    qnn_llama_reply reply{};
    reply.text = json;
    reply.text_size = std::strlen(json);
    write_files(reply, /*answered=*/true);
    attempt([&] { print(cat(json, "\n")); });
    if (failure_) std::rethrow_exception(failure_);
  }

  // Without --json, the reasoning goes to stderr, and ends its line there.
  void print_chunk(std::string_view json) {
    if (flags_.json) return print(cat(json, "\n"));
    const auto [reasoning, content, choice] = Delta::of(Json::parse(json));
    std::cerr << reasoning;
    in_reasoning_ |= !reasoning.empty();
    if (!content.empty()) end_reasoning();
    if (std::exchange(choice_, choice) < choice) print("\n");
    print(content);
  }

  void end_reasoning() {
    if (std::exchange(in_reasoning_, false)) std::cerr << "\n";
  }

  // Neither a closed pipe nor a full disk may cost the user the other results.
  void write_files(const qnn_llama_reply& reply, bool answered) {
    const Writing writing;
    if (!flags_.save.empty()) {
      attempt([&] { check(qnn_llama_save(session_.get(), flags_.save.c_str())); });
    }
    const bool read_prompt =
        reply.stop_reason != QNN_LLAMA_STOP_CANCELLED || reply.output_count > 0;
    if (logits_ && read_prompt) attempt([&] { logits_->commit(); });
    if (answered) attempt([&] { write_output({reply.text, reply.text_size}); });
  }

  qnn_llama_request make_request(const Prompt* prompt) {
    qnn_llama_request request;
    check(qnn_llama_request_init(session_.get(), &request));
    flags_.apply(request);
    if (prompt && prompt->ids) {
      static constexpr int32_t kNoIds = 0;  // an empty vector's data() may be null
      request.ids = prompt->ids->empty() ? &kNoIds : prompt->ids->data();
      request.id_count = prompt->ids->size();
    } else if (prompt) {
      request.text = prompt->text.data();
      request.text_size = prompt->text.size();
    }
    request.user = this;
    request.on_text = [](void* user, const char* text, size_t size) {
      auto& self = *static_cast<Command*>(user);
      return self.attempt([&] {
        if (!self.flags_.json) print({text, size});
      });
    };
    if (!logits_) return request;
    request.on_logits = [](void* user, const float* logits, size_t) {
      auto& self = *static_cast<Command*>(user);
      return self.attempt([&] { self.logits_->add_row(logits); });
    };
    return request;
  }

  // Keeps the first failure for the end of the turn, and says whether to cancel. So no exception
  // crosses the C API.
  template <typename Action>
  int attempt(Action action) {
    try {
      action();
    } catch (...) {
      if (!failure_) failure_ = std::current_exception();
    }
    return failure_ || interrupted();
  }

  void write_output(std::string_view reply) {
    if (flags_.output.empty()) return;
    replies_ += cat(reply, "\n");
    AtomicFile file(flags_.output);
    file.write(replies_);
    file.commit();
  }

  const Flags& flags_;
  std::unique_ptr<qnn_llama_session, void (*)(qnn_llama_session*)> session_{nullptr,
                                                                            qnn_llama_close};
  qnn_llama_info info_;
  double load_ms_;
  size_t notes_told_ = 0;  // bytes of the session's notes, which only grow
  int turns_ = 0;
  int choice_ = 0;  // of the latest chunk
  bool in_reasoning_ = false;
  std::optional<NpyWriter> logits_;
  std::string replies_;
  std::exception_ptr failure_;
};

void self_test(const Flags& flags) {
  struct Listener {
    bool json;
    std::exception_ptr failure;
  } listener{flags.json, nullptr};
  const qnn_llama_text_callback on_result = [](void* user, const char* json, size_t) {
    auto& self = *static_cast<Listener*>(user);
    try {
      print(self.json ? cat(json, "\n") : self_test_line(Json::parse(json)));
    } catch (...) {
      self.failure = std::current_exception();
    }
    return self.failure ? 1 : 0;
  };
  const qnn_llama_status status =
      qnn_llama_self_test(flags.model.c_str(), &flags.options, on_result, &listener);
  if (listener.failure) std::rethrow_exception(listener.failure);
  check(status);
}

int run(const std::vector<std::string>& arguments) {
  int failure = kBadUsage;
  try {
    const Flags flags = Flags::parse(arguments);
    failure = kFailed;
    for (const std::string& note : flags.notes) tell("note", note);
    if (flags.help || flags.version) {
      print(flags.help ? Flags::usage() : "qnn_llama_runner " QNN_LLAMA_VERSION "\n");
      return 0;
    }
    check_writable(flags);  // before the model has run
    if (flags.dry_run) return 0;
    std::optional<Heartbeat> heartbeat;
    if (flags.heartbeat_ms) heartbeat.emplace(flags.heartbeat_ms);
    flags.self_test ? self_test(flags) : Command(flags).run();
    return interrupted() ? kInterrupted : 0;
  } catch (const ClosedPipe&) {
    return kClosedPipe;
  } catch (const std::exception& error) {
    tell("error", error.what());
    return failure;
  }
}

}  // namespace
}  // namespace qnn_llama

int main(int argc, char** argv) {
  qnn_llama::handle_signals();
  return qnn_llama::run(qnn_llama::os::start_command(argc, argv));
}
