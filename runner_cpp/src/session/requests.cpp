// The part of Session that tells the kinds of request apart, and counts a request's tokens.
#include <utility>

#include "openai/fields.h"
#include "openai/request.h"
#include "responses/response.h"
#include "session/session.h"

namespace qnn_llama {
namespace {

struct Task {
  const char* name;
  const char* keys;  // of its requests
};
constexpr Task kGenerate{"generate", "'messages' or a 'prompt'"}, kEmbed{"embed", "an 'input'"},
    kRerank{"rerank", "a 'query' and 'documents'"};

const Task& task_of(const std::string& endpoint) {
  if (endpoint == "embeddings") return kEmbed;
  return endpoint == "rerank" ? kRerank : kGenerate;
}

// The endpoint that a request names, or else the one that its keys suggest.
std::string take_endpoint(Json& json, const Manifest& manifest) {
  if (!json.is_object()) Fields::refuse("", "is not a JSON object");
  if (const Json* given = json.find("endpoint")) {
    const std::string endpoint = given->is_string() ? given->string() : given->text();
    json.erase("endpoint");
    return endpoint;
  }
  if (json.find("messages")) return "chat/completions";
  if (json.find("input")) return manifest.readout ? "embeddings" : "responses";
  if (json.find("query") && !json.find("prompt")) return "rerank";
  return json.find("prompt") ? "completions" : "chat/completions";
}

}  // namespace

std::string Session::complete(std::string_view text, const ChunkCallback& on_chunk) {
  const Cancellation::Turn turn(cancellation_);
  Json json = parse_request(text);
  const std::string endpoint = take_endpoint(json, model_->manifest);
  if (endpoint == "tokenize") return count_tokens(std::move(json));
  require_task(endpoint);
  if (endpoint == "embeddings") return reader_->embed(json, turn.cancelled);
  if (endpoint == "rerank") return reader_->rerank(json, turn.cancelled);
  if (endpoint == "chat/completions") return complete_chat(json, on_chunk, turn.cancelled);
  if (endpoint == "completions") return complete_text(json, on_chunk, turn.cancelled);
  if (endpoint != "responses") {
    Fields::refuse("endpoint", cat("is '", endpoint.substr(0, 80), "'"),
                   "use chat/completions, responses, completions, embeddings, rerank or tokenize");
  }
  const ResponsesRequest request = ResponsesRequest::read(json);
  Response response(request, on_chunk);
  const auto translate = [&](const std::string& chunk) { return response.add(Json::parse(chunk)); };
  const std::string completion = complete_chat(request.chat, translate, turn.cancelled);
  return response.finish(Json::parse(completion)).text();
}

void Session::require_task(const std::string& endpoint) const {
  const std::optional<Readout>& readout = model_->manifest.readout;
  const Task& own = !readout ? kGenerate : readout->reranks ? kRerank : kEmbed;
  const Task& wanted = task_of(endpoint);
  if (&own != &wanted) {
    throw Error(
        Code::kInvalidArgument,
        cat(model_->manifest.name, " was exported to ", own.name, ", and cannot ", wanted.name),
        cat("send it a request with ", own.keys, ", or export a model with --task ", wanted.name));
  }
  if (readout && !reader_) Fields::refuse("", "needs the graphs", "leave out --tokenize");
}

// The count is that of the same request's `usage`. Neither the model nor its cache is touched.
std::string Session::count_tokens(Json json) {
  const ModelDefaults defaults{model_->manifest.sampling, model_->manifest.vocab_size};
  if (const Json* content = json.find("content")) {  // llama.cpp's spelling
    json.set("prompt", *content);
    json.erase("content");
  }
  if (!json.find("messages") && json.find("input")) json = ResponsesRequest::read(json).chat;

  std::vector<int32_t> ids;
  IgnoredKeys ignored;
  const bool is_chat = json.find("messages");
  if (is_chat) {
    if (!chat()) Fields::refuse("", "is a chat, and this session has no chat format", "count text");
    ChatRequest request = ChatRequest::read(json, defaults);
    if (!request.rules.tools.empty()) request.rules.tool_format = model_->chat->tool_format();
    request.truncates = request.truncates.value_or(false);
    write_request_prompt(request);
    ids = prompt_;
    ignored = request.ignored_keys;
  } else {
    const TextRequest request = TextRequest::read(json, defaults);
    if (!json["prompt"].is_string()) Fields::refuse("prompt", "is not a string");
    ids = model_->tokenizer->encode(json["prompt"].string(), ControlTokens::kRecognised);
    ignored = request.ignored_keys;
  }

  const Json tokens = Json::array(ids.begin(), ids.end());
  Json reply = Json::object({{"count", ids.size()}, {"max_model_len", context()}});
  // A server passes `tokens` on, and its own system prompt is not for its clients to read.
  if (!is_chat || !own_system_prompt_) reply.set("tokens", tokens);
  const Json places = Json::array(ignored.places().begin(), ignored.places().end());
  reply.set("runner", Json::object({{"prompt_ids", tokens}, {"ignored_keys", places}}));
  return reply.text();
}

}  // namespace qnn_llama
