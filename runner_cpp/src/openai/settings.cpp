#include "openai/settings.h"

#include <charconv>
#include <limits>
#include <map>

namespace qnn_llama {
namespace {

constexpr double kMaxBias = 100;

// The spellings of one setting. The first that a request has counts, and OpenAI's comes last, since
// the command's flags fill that one in.
const Fields::Keys kLimitKeys = {"max_completion_tokens", "max_output_tokens",
                                 "max_new_tokens",        "n_predict",
                                 "num_predict",           "max_tokens"},
                   kRepetitionKeys = {"repeat_penalty", "repetition_penalty"},
                   kSeedKeys = {"random_seed", "seed"}, kStopKeys = {"stop_sequences", "stop"},
                   kClientKeys = {"user", "safety_identifier", "prompt_cache_key"};

// The settings that may also stand in `options`, as they do for Ollama.
Fields::Keys option_keys() {
  Fields::Keys keys = {"temperature",       "top_k",           "top_p", "min_p",
                       "frequency_penalty", "presence_penalty"};
  for (const auto* more : {&kLimitKeys, &kRepetitionKeys, &kSeedKeys, &kStopKeys}) {
    keys.insert(keys.end(), more->begin(), more->end());
  }
  return keys;
}

template <typename Number>
bool read_digits(std::string_view text, Number& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size();
}

// From its text, since a double holds only 53 bits. -1 asks for a random seed, and other negative
// ones wrap around.
uint64_t read_seed(const Fields& fields, uint64_t absent) {
  const std::string_view key = fields.first_of(kSeedKeys);
  std::string text = fields.find(key) ? fields[key].text() : "-1";
  if (text.size() > 2 && text.substr(text.size() - 2) == ".0") text.resize(text.size() - 2);
  if (text == "-1") return absent;
  const bool negative = text[0] == '-';
  uint64_t value = 0;
  if (!read_digits(std::string_view(text).substr(negative), value)) {
    Fields::refuse(fields.place(key), "is not a whole number of 64 bits");
  }
  return negative ? -value : value;
}

void read_stops(const Fields& fields, std::vector<std::string>& stops) {
  const std::string_view key = fields.first_of(kStopKeys);
  const Json* given = fields.find(key);
  if (!given) return;
  stops.clear();
  for (const Json& stop : given->is_string() ? std::vector<Json>(1, *given)
                                             : fields.list(key, RequestSettings::kMaxStops)) {
    if (stop.is_null()) continue;
    if (!stop.is_string() || stop.string().find('\0') != std::string::npos) {
      Fields::refuse(fields.place(key), "has an item that is no string, or holds a NUL");
    }
    if (!stop.string().empty()) stops.push_back(stop.string());
  }
}

// Changes only the settings that `fields` has.
void read_options(const Fields& fields, RequestSettings& settings) {
  using Float = std::numeric_limits<float>;
  qnn_llama_sampling& s = settings.sampling;
  s.temperature = fields.real("temperature", s.temperature, 0, Float::max());
  s.top_k = std::max(fields.whole("top_k", s.top_k, -1), 0);
  s.top_p = fields.real("top_p", s.top_p, 0, 1);
  s.min_p = fields.real("min_p", s.min_p, 0, 1);
  s.repetition_penalty = fields.real(fields.first_of(kRepetitionKeys), s.repetition_penalty,
                                     Float::min(), Float::max());
  s.seed = read_seed(fields, s.seed);
  Penalties& penalties = settings.penalties;
  penalties.presence = fields.real("presence_penalty", penalties.presence, -2, 2);
  penalties.frequency = fields.real("frequency_penalty", penalties.frequency, -2, 2);
  // For llama.cpp -2 is "until the context is full", which is the same here, as is a huge limit.
  const std::string_view key = fields.first_of(kLimitKeys);
  const Json* limit = fields.find(key);
  const bool is_huge = limit && limit->is_number() && limit->number() > INT32_MAX;
  settings.max_tokens = is_huge ? -1 : std::max(fields.whole(key, settings.max_tokens, -2), -1);
  read_stops(fields, settings.stops);
}

// An object from ids to biases, or llama.cpp's list of pairs, in which false bans a token.
std::vector<TokenBias> read_biases(const Json& json, int vocab_size) {
  std::map<int32_t, double> biases;
  const auto add = [&](const std::string& id, const Json& bias) {
    int32_t token = 0;
    if (!read_digits(id, token) || token < 0 || token >= vocab_size) {
      Fields::refuse("logit_bias", cat("names '", id.substr(0, 80), "', which is no token id"),
                     cat("use the ids of this model's tokenizer, from 0 to ", vocab_size - 1));
    }
    const bool bans = bias.is_bool() && !bias.boolean();
    if (!bans && !bias.is_null() && !bias.is_number()) {
      Fields::refuse(cat("logit_bias.", id), "is not a number");
    }
    if (!bias.is_null())
      biases[token] = bans ? -kMaxBias : std::clamp(bias.number(), -kMaxBias, kMaxBias);
  };
  if (json.is_object()) {
    for (const Json& bias : json.members()) add(bias.key(), bias);
  } else {
    for (const Json& pair : json.is_array() ? json.array() : std::vector<Json>(1, json)) {
      if (!pair.is_array() || pair.array().size() != 2) {
        Fields::refuse("logit_bias", "is not an object from token ids to numbers");
      }
      add(pair.array()[0].text(), pair.array()[1]);
    }
  }
  std::vector<TokenBias> sorted;
  for (const auto& [id, nats] : biases) sorted.push_back({id, nats});
  return sorted;
}

std::string read_client(const Fields& fields) {
  Json labels = Json::object({});
  for (const std::string_view key : kClientKeys) {
    if (const Json* label = fields.find(key)) labels.set(std::string(key), *label);
  }
  return labels.members().empty() ? "" : labels.text();
}

}  // namespace

Fields::Keys with_setting_keys(Fields::Keys others) {
  const Fields::Keys own = {"options", "n", "logit_bias", "model", "stream", "stream_options"};
  for (const Fields::Keys& more : {own, option_keys(), kClientKeys}) {
    others.insert(others.end(), more.begin(), more.end());
  }
  return others;
}

void read_settings(const Fields& request, const ModelDefaults& model, RequestSettings& settings) {
  settings.sampling = model.sampling;
  read_options(request, settings);
  if (request.find("options")) read_options(request.object("options", option_keys()), settings);
  settings.choices = request.whole("n", 1, 1, RequestSettings::kMaxChoices);
  if (const Json* biases = request.find("logit_bias")) {
    settings.penalties.biases = read_biases(*biases, model.vocab_size);
  }
  settings.client = read_client(request);
  if (request.find("model")) settings.model = request.string("model");
  settings.stream = request.boolean("stream", false);
  if (request.find("stream_options")) {
    settings.stream_usage =
        request.object("stream_options", {"include_usage"}).boolean("include_usage", false);
  }
}

}  // namespace qnn_llama
