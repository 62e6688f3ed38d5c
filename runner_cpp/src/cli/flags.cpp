#include "cli/flags.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <iomanip>
#include <limits>

#include "base/bytes.h"
#include "base/error.h"
#include "cli/outputs.h"
#include "cli/text_reader.h"

namespace qnn_llama {
namespace {

constexpr char kSeeHelp[] = "see qnn_llama_runner --help";

// A flag as it was typed, and its value.
struct Argument {
  std::string name;
  const char* value;

  [[noreturn]] void refuse(const std::string& wanted) const {
    throw Error(Code::kInvalidArgument,
                cat(name, " takes ", wanted, ", not '", std::string_view(value).substr(0, 80), "'"),
                kSeeHelp);
  }

  template <typename T = int32_t>
  T whole(T min) const {
    T result = 0;
    const char* end = value + std::strlen(value);
    const auto [stop, error] = std::from_chars(value, end, result);
    if (error != std::errc() || stop != end || result < min) {
      refuse(cat("a whole number from ", min, " to ", std::numeric_limits<T>::max()));
    }
    return result;
  }

  float real() const {
    char* stop = nullptr;
    const float result = std::strtof(value, &stop);
    if (stop == value || *stop || !std::isfinite(result)) refuse("a number");
    return result;
  }

  bool is_auto() const {
    const std::string_view mode = value;
    if (mode != "auto" && mode != "disabled") refuse("auto or disabled");
    return mode == "auto";
  }

  std::string path() const {
    if (!*value) refuse("the name of a file");
    return value;
  }

  std::string content(Flags& flags) const {
    if (path() != "-") flags.prompt_files.push_back(value);
    if (flags.dry_run) return "";
    std::string text = TextReader(value).all();
    if (text.empty()) flags.notes.push_back(cat(name, " ", value, " is empty"));
    return text;
  }

  std::vector<int32_t> ids(Flags& flags) const {
    std::istringstream words(content(flags));
    std::vector<int32_t> result;
    for (std::string word; words >> word;) result.push_back(Argument{name, word.c_str()}.whole(0));
    return result;
  }
};

struct Flag {
  const char* name;
  const char* alias;  // ExecuTorch's name for it
  const char* value;  // null for a switch
  const char* help;   // null hides it
  void (*set)(Flags&, const Argument&);
};

void needless(Flags& flags, const Argument& argument) {
  flags.notes.push_back(argument.name + " is not needed, since the .pte describes itself");
}

#define SET(statement) [](Flags& f, [[maybe_unused]] const Argument& a) { statement; }

// clang-format off
const Flag kFlags[] = {
    {"--model", "--model_path", "FILE", "a .pte from `python -m llm.export`",
     SET(f.model = a.path())},
    {"--prompt", nullptr, "TEXT", "a turn; repeat it for a conversation",
     SET(f.prompts.push_back({a.value, {}}))},
    {"--prompt-file", nullptr, "FILE", "a turn from a file, or from standard input for -",
     SET(f.prompts.push_back({a.content(f), {}}))},
    {"--ids-file", nullptr, "FILE", "a whole sequence, as token ids between spaces",
     SET(f.prompts.push_back({"", a.ids(f)}))},
    {"--chat", nullptr, nullptr, "then go on with a turn for each line typed",
     SET(f.chat = true)},
    {"--request", nullptr, "FILE", "a request in OpenAI's JSON; - answers each line of input",
     SET(if (a.path() == "-") f.request_lines = true; else f.requests.push_back(a.content(f)))},
    {"--system", "--system_prompt", "TEXT", "the system prompt",
     SET(f.options.system_prompt = a.value)},
    {"--adapter", nullptr, "NAME", "one of the file's; a request's 'model' may name another",
     SET(f.options.adapter = a.value)},
    {"--raw", nullptr, nullptr, "complete the text, with no chat format",
     SET(f.options.raw = 1)},
    {"--no-think", nullptr, nullptr, "switch off thinking, as in Qwen3",
     SET(f.options.no_think = 1)},
    {"--restore", nullptr, "FILE", "go on from a saved conversation",
     SET(f.restore = a.path())},
    {"--save", nullptr, "FILE", "save the conversation after each turn",
     SET(f.save = a.path())},
    {"--max-tokens", nullptr, "N", "of a reply (default: until the context is full)",
     SET(f.max_tokens = a.whole(0))},
    {"--context", "--seq_len", "N", "use at most this much of the context",
     SET(f.options.context = a.whole(1))},
    {"--truncation", nullptr, "MODE", "auto: a request that is too long drops its oldest turns",
     SET(f.options.auto_truncation = a.is_auto())},
    {"--cache-mb", nullptr, "N", "MiB that keep earlier prompts warm (default: up to 256)",
     SET(const int mb = a.whole(0); f.options.cache_mb = mb > 0 ? mb : -1)},
    {"--stop", nullptr, "TEXT", "end a reply before this text; may be repeated",
     SET(f.stops.push_back(a.value))},
    {"--temperature", nullptr, "T", "0 is greedy (sampling defaults to the model's own)",
     SET(f.temperature = a.real())},
    {"--top-k", nullptr, "K", "0 is off", SET(f.top_k = a.whole(0))},
    {"--top-p", nullptr, "P", "1 is off", SET(f.top_p = a.real())},
    {"--min-p", nullptr, "P", "0 is off", SET(f.min_p = a.real())},
    {"--repetition-penalty", nullptr, "R", "1 is off", SET(f.repetition_penalty = a.real())},
    {"--seed", nullptr, "N", "(default: random)", SET(f.seed = a.whole<uint64_t>(0))},
    {"--json", nullptr, nullptr, "print a line of JSON for each reply",
     SET(f.json = true)},
    {"--heartbeat", nullptr, "MS", "with --json, print an empty line this often; end if unread",
     SET(f.heartbeat_ms = a.whole(1))},
    {"--output", "--output_path", "FILE", "also write the replies to a file",
     SET(f.output = a.path())},
    {"--tokenize", nullptr, nullptr, "print the prompt's ids as JSON, and run nothing",
     SET(f.options.tokenize_only = 1)},
    {"--self-test", nullptr, nullptr, "check and time each graph, and run no prompt",
     SET(f.self_test = true)},
    {"--dump-logits", nullptr, "FILE", "write the last prompt's logits as a float32 .npy",
     SET(f.dump_logits = a.path())},
    {"--step-tokens", nullptr, "N", "use only the graphs that take N tokens",
     SET(f.options.step_tokens = a.whole(1))},
    {"--no-guess", nullptr, nullptr, "decode one token a step",
     SET(f.options.no_guess = 1)},
    {"--performance-mode", nullptr, "MODE", "of the NPU: burst, balanced, power-saver and others",
     SET(f.options.performance_mode = a.value)},
    {"--no-checksum", nullptr, nullptr, "trust the model file, and load it sooner",
     SET(f.options.no_checksum = 1)},
    {"--verbose", nullptr, nullptr, "show QNN's log",
     SET(f.options.verbose = 1)},
    {"--version", nullptr, nullptr, "print the version", SET(f.version = true)},
    {"--help", "-h", nullptr, "print this", SET(f.help = true)},
    {"--dry-run", nullptr, nullptr, nullptr, SET(f.dry_run = true)},
    {"--tokenizer_path", nullptr, "FILE", nullptr, needless},
    {"--decoder_model_version", nullptr, "NAME", nullptr, needless},
    {"--eval_mode", nullptr, "N", nullptr, needless},
};
// clang-format on

const Flag& find_flag(const std::string& name) {
  for (const Flag& flag : kFlags) {
    if (name == flag.name || (flag.alias && name == flag.alias)) return flag;
  }
  throw Error(Code::kInvalidArgument, cat("unknown argument '", name, "'"),
              starts_with(name, "-") ? kSeeHelp : "put a prompt of several words in quotes");
}

void check_combination(const Flags& flags) {
  const auto refuse = [](const std::string& cause, const char* fix = kSeeHelp) {
    throw Error(Code::kInvalidArgument, cause, fix);
  };
  if (flags.model.empty()) refuse("--model is missing");
  const std::string files = flags.dump_logits + flags.save + flags.restore + flags.output;
  if (flags.options.tokenize_only && !files.empty()) {
    refuse("--tokenize runs nothing, so it has nothing to dump, save, restore or output");
  }
  if (flags.self_test && (flags.chat || flags.has_requests() || !flags.prompts.empty() ||
                          flags.options.tokenize_only || !files.empty())) {
    refuse("--self-test runs a prompt of its own, and reads and writes no other file");
  }
  if (flags.self_test && (flags.options.context || flags.options.step_tokens)) {
    refuse("--self-test checks every graph, so it takes no --context or --step-tokens");
  }
  if (flags.has_requests() && (flags.chat || !flags.prompts.empty())) {
    refuse("--request holds a whole conversation, so it goes with no other prompt, nor with --chat",
           "put those turns in its 'messages'");
  }
  if (flags.has_requests() && !flags.dump_logits.empty()) {
    refuse("--dump-logits does not go with --request", "ask for 'logprobs' in the request");
  }
  if (flags.heartbeat_ms && !flags.json) refuse("--heartbeat goes with --json");
  check_outputs(flags);
}

bool has_only_ids(const Flags& flags) {
  const auto is_ids = [](const Prompt& prompt) { return prompt.ids.has_value(); };
  return !flags.chat && !flags.prompts.empty() &&
         std::all_of(flags.prompts.begin(), flags.prompts.end(), is_ids);
}

}  // namespace

Flags Flags::parse(const std::vector<std::string>& arguments) {
  Flags flags;
  for (size_t i = 1; i < arguments.size(); ++i) {
    const char* word = arguments[i].c_str();
    const char* equals = std::strchr(word, '=');
    Argument argument{equals ? std::string(word, equals) : word, equals ? equals + 1 : nullptr};
    const Flag& flag = find_flag(argument.name);
    if (equals && !flag.value) argument.refuse("no value");
    if (!equals && flag.value) {
      if (++i == arguments.size())
        throw Error(Code::kInvalidArgument, argument.name + " needs a value", kSeeHelp);
      argument.value = arguments[i].c_str();
    }
    flag.set(flags, argument);
  }
  if (!flags.help && !flags.version) check_combination(flags);
  if (flags.options.no_think && has_only_ids(flags)) {
    flags.notes.push_back("--no-think does nothing, since --ids-file takes no chat format");
  }
  return flags;
}

std::string Flags::usage() {
  std::string text =
      "usage: qnn_llama_runner --model FILE [--prompt TEXT]... [options]\n\n"
      "Generates text on a Snapdragon's NPU, or elsewhere on Qualcomm's emulator.\n"
      "With no prompt, each line of standard input is a turn.\n\n";
  for (const Flag& flag : kFlags) {
    if (!flag.help) continue;
    text += cat("  ", std::left, std::setw(25), cat(flag.name, " ", flag.value ? flag.value : ""),
                flag.help, flag.alias ? cat(" (also ", flag.alias, ")") : "", "\n");
  }
  return text + "\nexample:\n  qnn_llama_runner --model x.pte --prompt \"Why is the sky blue?\"\n";
}

void Flags::apply(qnn_llama_request& request) const {
  qnn_llama_sampling& sampling = request.sampling;
  request.max_tokens = max_tokens.value_or(request.max_tokens);
  sampling.temperature = temperature.value_or(sampling.temperature);
  sampling.top_k = top_k.value_or(sampling.top_k);
  sampling.top_p = top_p.value_or(sampling.top_p);
  sampling.min_p = min_p.value_or(sampling.min_p);
  sampling.repetition_penalty = repetition_penalty.value_or(sampling.repetition_penalty);
  sampling.seed = seed.value_or(sampling.seed);
  request.stop_strings = stops.data();
  request.stop_string_count = stops.size();
}

}  // namespace qnn_llama
