#include "file/manifest.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/error.h"

namespace qnn_llama {
namespace {

// Far above any real model, and low enough that no product of sizes overflows.
constexpr int kMaxContext = 1 << 20, kMaxDimension = 1 << 16, kMaxLogits = 1 << 24;
constexpr size_t kMaxCacheEntries = 1 << 16;
constexpr int kSectionAlignment = 4096;

void require(bool condition, const std::string& complaint) {
  if (!condition) throw Error(Code::kBadFile, complaint);
}

int whole(const Json& value, int min, int max) { return static_cast<int>(value.integer(min, max)); }

float real(const Json& object, const char* key, float fallback) {
  const Json* value = object.find(key);
  return value ? static_cast<float>(std::clamp(value->number(), -1e30, 1e30)) : fallback;
}

template <typename Parse>
auto list(const Json& array, Parse parse) {
  std::vector<decltype(parse(array))> items;
  for (const Json& item : array.array()) items.push_back(parse(item));
  return items;
}

std::string name(const Json& value) { return value.string(); }

OpPackage parse_op_package(const Json& json) {
  const auto library = [&](const char* kind) {
    const Json* path = json["libraries"].find(kind);
    return path ? name(*path) : "";
  };
  return {name(json["name"]), name(json["interface"]), library("host"), library("cpu"),
          library("htp")};
}

Target parse_target(const Json& json) {
  const Json* packages = json.find("op_packages");
  return {name(json["soc"]), whole(json["htp"], 0, 999), name(json["qnn_version"]),
          json["emulator"].boolean(),
          packages ? list(*packages, parse_op_package) : std::vector<OpPackage>()};
}

Segment parse_segment(const Json& json) {
  return {name(json["method"]), list(json["inputs"], name), list(json["outputs"], name)};
}

Step parse_any_step(const Json& json) {
  return {whole(json["tokens"], 1, kMaxDimension), whole(json["context"], 2, kMaxContext),
          whole(json["slots"], 0, kMaxContext),    name(json["output"]),
          list(json["segments"], parse_segment),   real(json, "est_cycles", 0)};
}

Step parse_step(const Json& json) {
  Step step = parse_any_step(json);
  require(step.slots > 0, "a step has no slots");
  if (const Json* finish = json.find("finish"); finish && !finish->is_null()) {
    step.finish = whole((*finish)["segments"], 0, int(step.segments.size()) - 1);
  }
  if (const Json* found = json.find("whole_state")) step.whole_state = found->boolean();
  return step;
}

Step parse_opening(const Json& json, const Manifest& manifest) {
  const std::vector<Step>& steps = manifest.steps;
  const Step opening = parse_any_step(json);
  const auto shorter = [&](const Step& step) { return step.context <= opening.context; };
  require((opening.tokens == 1 || manifest.readout) && opening.slots == 0 &&
              std::all_of(steps.begin(), steps.end(), shorter),
          "the opening step has the wrong shape");
  return opening;
}

Head parse_head(const Json& json) {
  return {whole(json["tokens"], 1, kMaxDimension), name(json["method"]),
          real(json, "est_cycles", 0)};
}

CacheEntry parse_cache_entry(const Json& json) {
  const auto size = [&](const char* key, int max) { return size_t(whole(json[key], 1, max)); };
  return {name(json["name"]),
          name(json["update"]),
          size("outer", kMaxDimension),
          size("inner", kMaxDimension),
          size("bytes", 2),
          static_cast<uint16_t>(whole(json["fill"], -32768, 65535))};
}

RecurrentLayer parse_recurrent_layer(const Json& json) {
  const auto size = [&](const char* key, int min, int max) {
    return size_t(whole(json[key], min, max));
  };
  const RecurrentLayer layer{name(json["state"]),
                             name(json["update"]),
                             name(json["window"]),
                             name(json["window_update"]),
                             static_cast<uint16_t>(size("fill", 0, 65535)),
                             size("heads", 1, 128),
                             size("key_heads", 1, 128),
                             size("key_dim", 1, 512),
                             size("value_dim", 1, 512),
                             size("taps", 2, 8)};
  require(layer.heads % layer.key_heads == 0, "a recurrent layer's heads share keys unevenly");
  return layer;
}

void parse_sections(const Json& json, std::string_view body, Manifest& out) {
  for (const Json& section : json.members()) {
    const int64_t offset = section["offset"].integer(0, body.size());
    const int64_t size = section["size"].integer(0, body.size() - offset);
    require(offset % kSectionAlignment == 0, cat("section '", section.key(), "' is not aligned"));
    out.sections[section.key()] = body.substr(offset, size);
  }
}

Rescoring parse_rescoring(const Json& json, const Manifest& manifest) {
  const int count = manifest.logits.count;
  const auto section = [&](const char* key, size_t row_bytes) {
    const std::string_view bytes = manifest.section(name(json[key]));
    require(bytes.size() == count * row_bytes,
            cat("section '", name(json[key]), "' does not match the logits"));
    return bytes;
  };
  const size_t width = whole(json["width"], 1, kMaxDimension);
  const double factor = json["factor"].number();
  require(factor > 0, "the rescoring has no positive factor");
  return {size_t(whole(json["candidates"], 1, count)),
          width,
          factor,
          section("rows", width),
          section("scales", sizeof(float)),
          section("offsets", sizeof(int32_t))};
}

DrafterWeights parse_drafter(const Json& json, const Manifest& manifest) {
  std::string_view rest = manifest.section("drafter");
  const auto take = [&](size_t bytes) {
    require(bytes <= rest.size(), "section 'drafter' is too short");
    return std::exchange(rest, rest.substr(bytes)).substr(0, bytes);
  };
  const auto matrix = [&](size_t outputs, size_t inputs) {
    const size_t floats = outputs * sizeof(float);
    return Matrix{outputs, inputs, take(outputs * inputs), take(floats), take(floats)};
  };
  const auto size = [&](const char* key) -> size_t { return whole(json[key], 1, kMaxDimension); };
  const size_t width = size("width"), inner = size("inner"), tokens = size("tokens");
  DrafterWeights out{};
  out.rows = whole(json["rows"], 1, 32);
  out.zero_point = whole(json["zero_point"], 0, 65535);
  out.embedding = matrix(manifest.logits.count, width);
  out.entry = matrix(width, size("hidden"));
  for (size_t left = size("layers"); left > 0; --left) {
    out.layers.push_back({matrix(2 * inner, width), matrix(width, inner)});
  }
  out.head = matrix(tokens + 1, width);
  out.ids = take(tokens * sizeof(uint32_t));
  return out;
}

Readout parse_readout(const Json& json, const Manifest& manifest) {
  const auto id = [&](const Json& value) { return whole(value, 0, manifest.logits.count - 1); };
  const std::string &task = json["task"].string(), &pooling = json["pooling"].string();
  Readout out{};
  out.reranks = task == "rerank";
  out.pooling = pooling == "last"   ? Readout::kLast
                : pooling == "mean" ? Readout::kMean
                                    : Readout::kWeightedMean;
  out.tanh = json["tanh"].boolean();
  out.normalize = json["normalize"].boolean();
  const Json* most = json.find("max_tokens");
  out.max_tokens = most ? int(std::clamp<double>(most->number(), 1, kMaxContext)) : kMaxContext;
  out.start_ids = list(json["start_ids"], id);
  out.end_ids = list(json["end_ids"], id);
  for (const Json& own : json["prompts"].members()) {
    out.prompts[own.key()] = {own["text"].string(), whole(own["skipped"], 0, kMaxContext)};
  }
  out.size = whole(json["size"], 1, kMaxDimension);
  out.hidden = whole(json["hidden"], 1, kMaxDimension);
  out.zero_point = whole(json["zero_point"], 0, 65535);
  out.epsilon = json["epsilon"].number();
  out.matrix = manifest.section("readout");
  out.prefix_hidden = manifest.section("prefix_hidden");
  require(out.prompts.count("") && out.epsilon > 0 && out.prefix_hidden.size() == 4 * out.hidden &&
              out.matrix.size() == 4 * out.size * (out.hidden + 1),
          "the readout is not whole");
  return out;
}

// Each step must hold more of a text than the one before, and fill its context.
void order_for_readout(Manifest& out) {
  std::sort(out.steps.begin(), out.steps.end(),
            [](const Step& a, const Step& b) { return a.context < b.context; });
  int slots = 0;
  for (const Step& step : out.steps) {
    require(step.slots > std::exchange(slots, step.slots) && slots + step.tokens == step.context,
            "the steps do not fit a readout");
  }
  require(out.heads.empty() && out.recurrent.empty(), "a readout has a head or a recurrent layer");
}

void parse_program(const Json& json, Manifest& out) {
  out.cache = list(json["cache"], parse_cache_entry);
  require(out.cache.size() <= kMaxCacheEntries, "the cache has too many entries");
  if (const Json* found = json.find("recurrent"))
    out.recurrent = list(*found, parse_recurrent_layer);
  require(out.recurrent.size() <= kMaxCacheEntries, "there are too many recurrent layers");
  out.mask = {static_cast<uint16_t>(whole(json["mask"]["visible"], 0, 65535)),
              static_cast<uint16_t>(whole(json["mask"]["hidden"], 0, 65535))};

  const Json& logits = json["logits"];
  const int size = whole(logits["size"], 1, kMaxLogits);
  out.logits = {size, whole(logits["count"], 1, size), real(logits, "scale", 0),
                whole(logits["zero_point"], 0, 65535)};
  require(out.logits.scale > 0, "the logits have no positive scale");
  if (const Json* found = json.find("rescoring")) out.rescoring = parse_rescoring(*found, out);
  if (const Json* found = json.find("drafter")) out.drafter = parse_drafter(*found, out);
  if (const Json* found = json.find("readout")) out.readout = parse_readout(*found, out);

  out.steps = list(json["steps"], parse_step);
  require(!out.steps.empty(), "there are no steps");
  std::stable_sort(out.steps.begin(), out.steps.end(), [](const Step& a, const Step& b) {
    return std::tie(a.tokens, a.context) < std::tie(b.tokens, b.context);
  });
  if (const Json* found = json.find("opening")) out.opening = parse_opening(*found, out);
  out.heads = list(json["heads"], parse_head);
  std::stable_sort(out.heads.begin(), out.heads.end(),
                   [](const Head& a, const Head& b) { return a.tokens < b.tokens; });
  if (out.readout) return order_for_readout(out);
  require(!out.heads.empty() && out.heads[0].tokens == 1, "there is no head for one token");
}

Variant parse_variant(const std::string& adapter, const Manifest& manifest) {
  const std::string folder = adapter.empty() ? "" : cat("adapters/", adapter, "/");
  const auto section = [&](const char* name, size_t bytes) {
    const std::string_view found = bytes ? manifest.section(folder + name) : "";
    require(found.size() >= bytes, cat("section '", folder, name, "' is too short"));
    return found;
  };
  size_t factors = 0;
  for (const Factor& factor : manifest.factors) factors += factor.bytes;
  return {
      adapter, section("factors", adapter.empty() ? 0 : factors),
      section("prefix_cache", manifest.slot_bytes()),
      section("prefix_state", manifest.state_bytes()),
      section("prefix_logits", manifest.readout ? 0 : manifest.logits.count * sizeof(uint16_t))};
}

void parse_adapters(const Json& json, Manifest& out) {
  if (const Json* found = json.find("factors")) {
    out.factors = list(*found, [](const Json& own) {
      return Factor{name(own["name"]), size_t(whole(own["bytes"], 1, INT32_MAX))};
    });
  }
  if (const Json* found = json.find("earlier_files")) out.earlier_files = list(*found, name);
  out.variants = {parse_variant("", out)};
  if (const Json* found = json.find("adapters")) {
    for (const Json& own : found->array()) {
      out.variants.push_back(parse_variant(name(own["name"]), out));
    }
  }
}

void parse_text(const Json& json, Manifest& out) {
  const auto id = [&](const Json& value) { return whole(value, 0, out.logits.count - 1); };
  out.prefix_id = id(json["prefix_id"]);
  if (const Json* bos = json.find("bos_id")) out.bos_id = id(*bos);
  out.stop_ids = list(json["stop_ids"], id);
  out.vocab_size = whole(json["vocab_size"], 1, out.logits.count);
  const Json& sampling = json["sampling"];
  const Json* top_k = sampling.find("top_k");
  out.sampling = {real(sampling, "temperature", 0),
                  top_k ? whole(*top_k, 0, INT32_MAX) : 0,
                  real(sampling, "top_p", 1),
                  real(sampling, "min_p", 0),
                  real(sampling, "repetition_penalty", 1),
                  0};
  if (const Json* chat = json.find("chat")) out.chat = *chat;
}

}  // namespace

Manifest Manifest::parse(std::string_view text, std::string_view body) {
  const Json json = Json::parse(text);
  Manifest out;
  if (const Json* model = json.find("model")) out.name = (*model)["name"].string();
  parse_sections(json["sections"], body, out);
  out.target = parse_target(json["target"]);
  parse_program(json["program"], out);
  parse_text(json["text"], out);
  parse_adapters(json["program"], out);
  return out;
}

std::string_view Manifest::section(const std::string& name) const {
  const auto found = sections.find(name);
  require(found != sections.end(), cat("there is no section '", name, "'"));
  return found->second;
}

const Variant* Manifest::find_variant(const std::string& wanted) const {
  for (const Variant& own : variants) {
    if (wanted == (own.adapter.empty() ? name : own.adapter)) return &own;
  }
  return nullptr;
}

const Variant& Manifest::variant(const std::string& wanted, const std::string& asker) const {
  if (const Variant* found = find_variant(wanted)) return *found;
  std::string adapters;
  for (const Variant& own : variants) adapters += own.adapter.empty() ? "" : own.adapter + ", ";
  throw Error(Code::kInvalidArgument,
              cat(asker, " is '", wanted.substr(0, 80), "', and the file has no such adapter"),
              adapters.empty() ? "export the model with --adapter NAME=PATH"
                               : cat("use ", adapters, "or ", name, " for the base model"));
}

bool Manifest::is_stop_id(int32_t id) const {
  return std::find(stop_ids.begin(), stop_ids.end(), id) != stop_ids.end();
}

void Manifest::check_ids(const std::vector<int32_t>& ids) const {
  for (const int32_t id : ids) {
    if (id >= 0 && id < logits.count) continue;
    throw Error(Code::kInvalidArgument, cat("the model has no token ", id),
                cat("use ids from 0 to ", logits.count - 1));
  }
}

int Manifest::cache_slots() const {
  int slots = 0;
  for (const Step& step : steps) slots = std::max({slots, step.context, step.slots});
  return slots;
}

size_t Manifest::state_bytes() const {
  size_t bytes = 0;
  for (const RecurrentLayer& layer : recurrent) bytes += layer.packed_bytes();
  return bytes;
}

size_t Manifest::slot_bytes() const {
  size_t bytes = 0;
  for (const CacheEntry& entry : cache) bytes += entry.slot_bytes();
  return bytes;
}

}  // namespace qnn_llama
