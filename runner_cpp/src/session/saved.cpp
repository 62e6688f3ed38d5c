#include "session/saved.h"

#include <algorithm>
#include <ctime>

#include "base/bytes.h"
#include "base/error.h"
#include "base/json.h"
#include "base/os.h"
#include "base/xxh64.h"
#include "openai/envelope.h"
#include "session/save_file.h"

namespace qnn_llama {
namespace {

constexpr uint32_t kVersion = 1;
constexpr size_t kVersionAt = 8, kJsonSizeAt = 12, kModelAt = 16, kJsonAt = 24;
constexpr size_t kChecksumSize = sizeof(uint64_t);

Json to_json(const std::tm& date) {
  return Json::object({{"year", date.tm_year + 1900},
                       {"month", date.tm_mon + 1},
                       {"day", date.tm_mday},
                       {"seconds", (date.tm_hour * 60 + date.tm_min) * 60 + date.tm_sec}});
}

Json to_json(const CachedRequest& request) {
  const auto& [client, shared_ids, date] = request;
  return Json::object({{"client", client},
                       {"shared_ids", Json::array(shared_ids.begin(), shared_ids.end())},
                       {"date", to_json(date)}});
}

std::string to_json(const Conversation& conversation, const std::optional<CachedRequest>& request,
                    const Engine& engine, const Snapshots& snapshots) {
  const auto& [chat, system, adapter, turns, date, ids] = conversation;
  const std::vector<int32_t>& cached = engine.ids();
  std::vector<Json> spoken;
  for (const Turn& turn : turns) {
    spoken.push_back(Json::object({{"user", turn.user}, {"assistant", turn.assistant}}));
  }
  std::vector<int> positions;
  for (const Snapshot& own : snapshots) positions.push_back(own.position);
  Json json = Json::object({
      {"chat", chat},
      {"system_prompt", system ? Json(*system) : Json()},
      {"turns", Json::array(spoken.begin(), spoken.end())},
      {"date", to_json(date)},
      {"ids", Json::array(ids.begin(), ids.end())},
      {"request", request ? to_json(*request) : Json()},
      {"cached_ids", Json::array(cached.begin(), cached.end())},
  });
  if (!adapter.empty()) json.set("adapter", adapter);
  if (const std::string& own = engine.variant().adapter; !own.empty())
    json.set("cached_adapter", own);
  if (!positions.empty()) json.set("snapshots", Json::array(positions.begin(), positions.end()));
  return json.text();
}

std::tm parse_date(const Json& json) {
  std::tm date{};
  date.tm_year = static_cast<int>(json["year"].integer(1900, 9999)) - 1900;
  date.tm_mon = static_cast<int>(json["month"].integer(1, 12)) - 1;
  date.tm_mday = static_cast<int>(json["day"].integer(1, 31));
  if (const Json* seconds = json.find("seconds")) {
    date.tm_sec = static_cast<int>(seconds->integer(0, 24 * 60 * 60));
  }
  return os::normalized(date);
}

// They lie before the keys and values.
void take_snapshots(const Json& positions, size_t bytes, Saved& saved) {
  const int size = static_cast<int>(saved.cached_ids.size());
  int position = 0;
  for (const Json& each : positions.array()) {
    position = static_cast<int>(each.integer(position + 1, size));
    if (saved.cache.size() < bytes) break;
    saved.snapshots.push_back(
        {position, std::make_shared<const std::string>(saved.cache.substr(0, bytes))});
    saved.cache.remove_prefix(bytes);
  }
  if (last_snapshot(saved.snapshots, size) != size) {
    throw Error(Code::kBadFile, "it lacks the state of its last token");
  }
}

CachedRequest parse_cached_request(const Json& json) {
  CachedRequest request{json["client"].string(), {}, parse_date(json["date"])};
  for (const Json& id : json["shared_ids"].array()) {
    request.shared_ids.push_back(static_cast<int32_t>(id.integer(0)));
  }
  return request;
}

std::vector<int32_t> parse_ids(const Json& json, const Manifest& manifest, size_t capacity) {
  std::vector<int32_t> ids;
  for (const Json& id : json.array()) {
    ids.push_back(static_cast<int32_t>(id.integer(0, manifest.logits.count - 1)));
  }
  const bool can_start = ids.empty() || manifest.opening || ids[0] == manifest.prefix_id;
  if (!can_start || ids.size() > capacity) {
    throw Error(Code::kBadFile, cat("'", json.key(), "' is no sequence of this model"));
  }
  return ids;
}

Saved parse_content(std::string_view file, const Manifest& manifest, int capacity) {
  const size_t json_size = load<uint32_t>(file.data() + kJsonSizeAt);
  if (json_size > file.size() - kJsonAt) throw Error(Code::kBadFile, "its header is invalid");
  const Json json = Json::parse(file.substr(kJsonAt, json_size));

  const auto variant = [&](const char* key) -> const Variant& {
    return json.find(key) ? manifest.variant(json[key].string(), cat("'", key, "'"))
                          : manifest.base();
  };
  Saved saved;
  saved.variant = &variant("cached_adapter");
  Conversation& conversation = saved.conversation;
  conversation.adapter = variant("adapter").adapter;
  conversation.chat = json["chat"].boolean();
  if (const Json* system = json.find("system_prompt"))
    conversation.system_prompt = system->string();
  for (const Json& turn : json["turns"].array()) {
    conversation.turns.push_back({turn["user"].string(), turn["assistant"].string()});
  }
  conversation.date = parse_date(json["date"]);
  conversation.ids = parse_ids(json["ids"], manifest, capacity);
  if (!manifest.opening && conversation.ids.size() == 1) conversation.ids.clear();  // the prefix
  if (const Json* request = json.find("request")) {
    saved.request = parse_cached_request(*request);
  } else if (!json.member("request") && conversation.chat && !conversation.ids.empty()) {
    // Earlier runners kept a request in `ids`, without its labels.
    saved.request = {/*client=*/"", /*shared_ids=*/{}, conversation.date};
  }
  saved.cached_ids = parse_ids(json["cached_ids"], manifest, capacity);
  saved.cache = file.substr(kJsonAt + json_size);
  if (manifest.state_bytes() && !saved.cached_ids.empty()) {
    take_snapshots(json["snapshots"], manifest.state_bytes(), saved);
  }
  if (saved.cache.size() != saved.cached_ids.size() * manifest.slot_bytes()) {
    throw Error(Code::kBadFile, "its cache has the wrong size");
  }
  return saved;
}

}  // namespace

void write_saved(const std::string& path, uint64_t model, const Conversation& conversation,
                 const std::optional<CachedRequest>& request, const Engine& engine) {
  refuse_other_than_save(path);
  AtomicFile file(path, AtomicFile::kPrivate);
  Xxh64 checksum;
  const auto write = [&](std::string_view bytes) {
    checksum.update(bytes);
    file.write(bytes);
  };
  const Snapshots snapshots = engine.snapshots(kKeptSnapshots);
  const std::string json = to_json(conversation, request, engine, snapshots);
  write(kSaveMagic);
  write(bytes_of(kVersion));
  write(bytes_of(static_cast<uint32_t>(json.size())));
  write(bytes_of(model));
  write(json);
  for (const Snapshot& own : snapshots) write(*own.state);
  engine.cache().pack(write);
  file.write(bytes_of(checksum.digest()));
  file.commit();
}

Saved parse_saved(std::string_view file, const std::string& name, uint64_t model,
                  const Manifest& manifest, int capacity) {
  constexpr char kStartAnew[] = "start a new conversation";
  const auto damaged = [&](const std::string& why) {
    return Error(Code::kBadFile, cat(name, " is damaged: ", why), kStartAnew);
  };
  if (!starts_with(file, kSaveMagic)) {
    throw Error(Code::kBadFile, cat(name, " is not a saved conversation"),
                "give a file that the runner has saved");
  }
  if (file.size() < kJsonAt + kChecksumSize) throw damaged("it is truncated");
  if (const auto version = load<uint32_t>(file.data() + kVersionAt); version != kVersion) {
    throw Error(Code::kIncompatible,
                cat(name, " has format ", version, ", and this runner reads format ", kVersion),
                "update the runner");
  }
  const std::string_view content = file.substr(0, file.size() - kChecksumSize);
  if (xxh64(content) != load<uint64_t>(file.data() + content.size())) {
    throw damaged("its checksum does not match");
  }
  const uint64_t saver = load<uint64_t>(file.data() + kModelAt);
  const std::vector<std::string>& earlier = manifest.earlier_files;
  if (saver != model && !std::count(earlier.begin(), earlier.end(), hex_id(saver))) {
    throw Error(Code::kIncompatible, cat(name, " was saved from another model or export"),
                cat("use the .pte that saved it, or ", kStartAnew));
  }
  try {
    return parse_content(content, manifest, capacity);
  } catch (const Error& error) {
    throw damaged(error.cause());
  }
}

}  // namespace qnn_llama
