#include "openai/fields.h"

#include "base/utf8.h"

namespace qnn_llama {

void IgnoredKeys::add(std::string_view place) {
  constexpr size_t kMaxPlaces = 64;
  std::string general;
  bool in_index = false;
  for (const char c : place) {
    in_index = c == '[' || (in_index && c >= '0' && c <= '9');
    if (c == '[' || !in_index) general += c;
  }
  general = utf8::repaired(general);
  if (places_.size() < kMaxPlaces && !std::count(places_.begin(), places_.end(), general)) {
    places_.push_back(std::move(general));
  }
}

Fields::Fields(IgnoredKeys& ignored, const Json& json, std::string path, const Keys& known,
               std::initializer_list<Unsupported> unsupported)
    : ignored_(ignored), json_(json), path_(std::move(path)) {
  if (!json.is_object()) refuse(path_, "is not a JSON object");
  for (const Json& value : json.members()) {
    if (value.is_null() || std::count(known.begin(), known.end(), value.key())) continue;
    const auto rule = std::find_if(unsupported.begin(), unsupported.end(),
                                   [&](const Unsupported& u) { return u.key == value.key(); });
    if (rule == unsupported.end()) {
      ignored_.add(place(value.key().substr(0, 80)));
    } else if (const std::string text = value.text();
               text != rule->harmless && text != "[]" && text != R"("")") {
      refuse(place(value.key()), "is not supported",
             cat("leave it out, or set it to ", rule->harmless));
    }
  }
}

std::string_view Fields::first_of(const Keys& spellings) const {
  const auto given = [this](std::string_view key) { return find(key) != nullptr; };
  return *std::find_if(spellings.begin(), spellings.end() - 1, given);
}

}  // namespace qnn_llama
