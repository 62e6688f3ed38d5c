#include "readout/reader.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/bytes.h"

namespace qnn_llama {
namespace {

constexpr size_t kMaxTexts = 2048;  // as OpenAI's limit
constexpr size_t kAll = SIZE_MAX;
constexpr char kSee[] = "see docs/embeddings.md for the format";

std::vector<const Step*> all_steps(const Manifest& manifest) {
  std::vector<const Step*> steps;
  for (const Step& step : manifest.steps) steps.push_back(&step);
  return steps;
}

std::string base64(std::string_view bytes) {
  constexpr char kDigits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text;
  for (; !bytes.empty(); bytes.remove_prefix(std::min<size_t>(3, bytes.size()))) {
    uint32_t bits = 0;
    for (size_t i = 0; i < 3; ++i) bits = bits << 8 | (i < bytes.size() ? uint8_t(bytes[i]) : 0);
    for (size_t i = 0; i < 4; ++i)
      text += i <= bytes.size() ? kDigits[bits >> (18 - 6 * i) & 63] : '=';
  }
  return text;
}

void normalize(std::vector<float>& vector) {
  const double squares = std::inner_product(vector.begin(), vector.end(), vector.begin(), 0.0);
  for (float& value : vector) value /= std::max(std::sqrt(squares), 1e-12);
}

// One string or a list of them. A document may also be an object with a "text".
std::vector<std::string> read_texts(const Fields& request, const char* key) {
  if (request[key].is_string()) return {request.string(key)};
  std::vector<std::string> texts;
  for (const Json& item : request.list(key, kMaxTexts)) {
    if (item.is_number() || item.is_array()) {
      Fields::refuse(key,
                     "holds token ids, which clients make with OpenAI's tokenizer, not this one",
                     "send text. With LangChain's OpenAIEmbeddings, set "
                     "check_embedding_ctx_length=False");
    }
    const Json* text = item.is_object() ? item.find("text") : &item;
    if (!text || !text->is_string()) {
      Fields::refuse(request.place(key, texts.size()), "is not a string", kSee);
    }
    texts.push_back(text->string());
  }
  if (texts.empty()) Fields::refuse(key, "is an empty list", "give at least one text");
  return texts;
}

}  // namespace

Reader::Reader(const Model& model, Program& program, const qnn_llama_options& options)
    : manifest_(model.manifest),
      readout_(*manifest_.readout),
      tokenizer_(*model.tokenizer),
      steps_(all_steps(manifest_)),
      context_(std::min({steps_.back()->context, readout_.max_tokens,
                         options.context > 0 ? options.context : INT32_MAX})),
      truncates_(options.auto_truncation),
      pooler_(manifest_, program) {}

std::string Reader::embed(const Json& json, const std::atomic<bool>& cancelled) {
  IgnoredKeys ignored;
  const Fields request(ignored, json, "",
                       {"input", "model", "dimensions", "encoding_format", "truncation", "truncate",
                        "prompt_name", "input_type", "user"});
  const size_t size = request.whole("dimensions", readout_.size, 1, readout_.size);
  const bool packed =
      request.find("encoding_format") && request.string("encoding_format") == "base64";
  if (!packed) request.expect("encoding_format", "float");
  const Readout::Prompt& prompt = prompt_of(request);
  std::vector<Sequence> texts;
  for (const std::string& text : read_texts(request, "input")) {
    texts.push_back(framed(tokenizer_.encode(prompt.text + text, ControlTokens::kRecognised),
                           truncates(request) ? 0 : kAll, request.place("input", texts.size())));
  }

  const int before = pooler_.steps_run();
  std::string items;  // as text, which takes a tenth of the memory
  int index = 0;
  for (const State& state : pooler_.pool(texts, prompt.skipped, steps_, cancelled)) {
    std::vector<float> vector = project(state);
    vector.resize(size);
    for (float& value : vector) value = readout_.tanh ? std::tanh(value) : value;
    if (readout_.normalize) normalize(vector);
    const Json embedding = packed ? base64({reinterpret_cast<char*>(vector.data()), 4 * size})
                                  : Json::array(vector.begin(), vector.end());
    items += index ? "," : "";
    items += Json::object({{"object", "embedding"}, {"index", index++}, {"embedding", embedding}})
                 .text();
  }
  return reply(request, "data", items, texts, pooler_.steps_run() - before, ignored);
}

std::string Reader::rerank(const Json& json, const std::atomic<bool>& cancelled) {
  IgnoredKeys ignored;
  const Fields request(ignored, json, "",
                       {"query", "documents", "texts", "model", "top_n", "top_k", "instruction",
                        "return_documents", "truncation", "truncate", "user"});
  const std::string key(request.first_of({"texts", "documents"}));
  const std::vector<std::string> documents = read_texts(request, key.c_str());
  const int most = request.whole(request.first_of({"top_k", "top_n"}), INT32_MAX, 1);
  const bool with_text = request.boolean("return_documents", false);
  const std::string question = cat(
      "<Instruct>: ",
      request.find("instruction") ? request.string("instruction") : readout_.prompts.at("").text,
      "\n<Query>: ", request.string("query"), "\n<Document>:");
  // A document must not be able to end its turn, and answer for the model.
  const auto encode = [&](const std::string& text) {
    return tokenizer_.encode(text, ControlTokens::kAsText);
  };
  const size_t kept = truncates(request) ? encode(question).size() + 1 : kAll;
  std::vector<Sequence> texts;
  for (const std::string& document : documents) {
    texts.push_back(
        framed(encode(cat(question, " ", document)), kept, request.place(key, texts.size())));
  }

  const int before = pooler_.steps_run();
  std::vector<float> odds;
  for (const State& state : pooler_.pool(texts, 0, steps_, cancelled))
    odds.push_back(project(state)[0]);
  std::vector<int> order(odds.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return odds[a] > odds[b]; });
  order.resize(std::min<size_t>(order.size(), most));
  std::string items;
  for (const int index : order) {
    Json item = Json::object(
        {{"index", index}, {"relevance_score", 1 / (1 + std::exp(-double{odds[index]}))}});
    if (with_text) item.set("document", Json::object({{"text", documents[index]}}));
    items += cat(items.empty() ? "" : ",", item.text());
  }
  return reply(request, "results", items, texts, pooler_.steps_run() - before, ignored);
}

// Under our name for it, which Voyage has as a flag, or under that of text-embeddings-inference.
bool Reader::truncates(const Fields& request) const {
  const std::string_view key = request.first_of({"truncate", "truncation"});
  if (!request.find(key) || request[key].is_bool()) return request.boolean(key, truncates_);
  if (request.string(key) != "disabled") request.expect(key, "auto");
  return request.string(key) == "auto";
}

// A `prompt_name` must be one of the checkpoint's. An `input_type` only says what the text is for.
const Readout::Prompt& Reader::prompt_of(const Fields& request) const {
  const auto& prompts = readout_.prompts;
  std::vector<std::string> names;
  if (request.find("prompt_name")) {
    names = {request.string("prompt_name")};
    std::string known;
    for (const auto& [name, prompt] : prompts) known += name.empty() ? "" : cat("'", name, "', ");
    if (!prompts.count(names[0])) {
      Fields::refuse("prompt_name", cat("is '", names[0].substr(0, 80), "', which the model lacks"),
                     cat("use ", known, known.empty() ? "" : "or ", "no 'prompt_name'"));
    }
  } else if (request.find("input_type")) {
    names = {request.string("input_type")};
    if (starts_with(names[0], "search_")) names[0].erase(0, sizeof "search");  // Cohere's spelling
    if (names[0] == "document" || names[0] == "passage") names = {"document", "passage", "corpus"};
  }
  for (const std::string& name : names) {
    if (prompts.count(name)) return prompts.at(name);
  }
  return prompts.at("");
}

// With the model's own tokens around it. A text that is too long loses its end, unless it would
// then have fewer than `kept` tokens.
Sequence Reader::framed(Sequence ids, size_t kept, const std::string& place) const {
  const size_t around = readout_.start_ids.size() + readout_.end_ids.size();
  const size_t room = context_ - std::min<size_t>(around, context_);
  if (around + ids.size() > size_t(context_) && room < std::max<size_t>(kept, 1)) {
    throw Error(Code::kTooLong,
                cat("'", place, "' is too long: it takes ", around + ids.size(),
                    " tokens, and the context holds ", context_),
                kept == kAll ? "split it, or cut its end with \"truncation\": \"auto\""
                             : "shorten the query, or export the model with a larger --context");
  }
  ids.resize(std::min(ids.size(), room));
  ids.insert(ids.begin(), readout_.start_ids.begin(), readout_.start_ids.end());
  ids.insert(ids.end(), readout_.end_ids.begin(), readout_.end_ids.end());
  if (ids.empty()) Fields::refuse(place, "is empty", "leave it out");
  return ids;
}

std::vector<float> Reader::project(const State& state) const {
  std::vector<float> result(readout_.size), row(state.size() + 1);  // a row ends in its bias
  for (size_t i = 0; i < result.size(); ++i) {
    readout_.matrix.copy(reinterpret_cast<char*>(row.data()), 4 * row.size(), 4 * row.size() * i);
    result[i] = std::inner_product(state.begin(), state.end(), row.begin(), row.back());
  }
  return result;
}

std::string Reader::reply(const Fields& request, const char* key, const std::string& items,
                          const std::vector<Sequence>& texts, int steps,
                          const IgnoredKeys& ignored) const {
  size_t tokens = 0;
  for (const Sequence& ids : texts) tokens += ids.size();
  const Json places = Json::array(ignored.places().begin(), ignored.places().end());
  const Json rest = Json::object({
      {"model", request.find("model") ? request.string("model") : manifest_.name},
      {"usage", Json::object({{"prompt_tokens", tokens}, {"total_tokens", tokens}})},
      {"runner", Json::object({{"steps", steps}, {"ignored_keys", places}})},
  });
  return cat(R"({"object":"list",")", key, "\":[", items, "],", rest.text().substr(1));
}

}  // namespace qnn_llama
