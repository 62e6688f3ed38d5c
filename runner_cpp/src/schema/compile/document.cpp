#include "schema/compile/document.h"

#include <algorithm>
#include <charconv>

#include "base/bytes.h"
#include "base/error.h"

namespace qnn_llama::schema {
namespace {

constexpr size_t kMaxUriBytes = 1024;  // a longer id is ignored

// Whether all of `text` is a number.
bool read_number(std::string_view text, int base, size_t& number) {
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, number, base);
  return result.ec == std::errc() && result.ptr == end;
}

// Takes one step of a JSON Pointer in a URI (RFC 6901). Null if there is no such child.
const Json* child(const Json& parent, std::string_view step) {
  std::string key;
  size_t number = 0;
  for (size_t i = 0; i < step.size(); ++i) {
    const std::string_view next = step.substr(i, 3);
    if (next.size() == 3 && next[0] == '%' && read_number(next.substr(1), 16, number)) {
      key += char(number), i += 2;
    } else if (next.substr(0, 2) == "~0" || next.substr(0, 2) == "~1") {
      key += step[++i] == '0' ? '~' : '/';
    } else {
      key += step[i];
    }
  }
  if (parent.is_object()) return parent.member(key);
  const bool listed =
      parent.is_array() && read_number(key, 10, number) && number < parent.array().size();
  return listed ? &parent.array()[number] : nullptr;
}

// Draft 4 writes `id` for `$id`. Empty if there is neither.
std::string_view id_of(const Json& part) {
  for (const char* key : {"$id", "id"}) {
    const Json* id = part.is_object() ? part.member(key) : nullptr;
    if (id && id->is_string()) return id->string();
  }
  return {};
}

// The URI that `reference` means in a schema whose own is `base`, without its fragment.
std::string resolved(std::string_view base, std::string_view reference) {
  reference = reference.substr(0, reference.find('#'));
  if (reference.empty()) return std::string(base);
  if (reference.find(':') < reference.find('/')) return std::string(reference);
  const size_t host = base.find("//");
  const size_t path = host == base.npos ? 0 : std::min(base.find('/', host + 2), base.size());
  std::string uri(base.substr(0, reference[0] == '/' ? path : std::max(path, base.rfind('/') + 1)));
  if (reference[0] != '/' && path > 0 && uri.size() == path) uri += '/';
  for (; starts_with(reference, "../"); reference.remove_prefix(3)) {
    if (uri.size() > path + 1) uri.resize(uri.rfind('/', uri.size() - 2) + 1);
  }
  return uri += reference.substr(starts_with(reference, "./") ? 2 : 0);
}

}  // namespace

void Document::index(const Json& part, const Json* parent, const std::string* base) {
  const std::string_view id = id_of(part);
  if (!parent || (!id.empty() && base->size() + id.size() <= kMaxUriBytes)) {
    base = &names_.emplace(resolved(*base, id.substr(0, kMaxUriBytes)), &part).first->first;
    if (const size_t hash = id.find('#'); hash != id.npos)
      names_.emplace(cat(*base, id.substr(hash)), &part);
  }
  parts_[&part] = {parent, base};
  if (!part.is_array() && !part.is_object()) return;
  for (const Json& child : part.is_array() ? part.array() : part.members()) {
    if (child.key() == "$anchor" && child.is_string())
      names_.emplace(*base + "#" + child.string(), &part);
    index(child, &part, base);
  }
}

const Document::Part& Document::about(const Json& part) {
  const std::string no_base;
  if (parts_.empty()) index(root_, nullptr, &no_base);
  return parts_.at(&part);
}

const Json* Document::target(const Json& reference) {
  const Json* found = find(*about(reference).base, reference.string());
  // Many generators write ids in every part, and still refer to everything from the root.
  return found ? found : find(*about(root_).base, reference.string());
}

const Json* Document::find(const std::string& base, std::string_view reference) const {
  const std::string_view fragment =
      reference.substr(std::min(reference.find('#'), reference.size()));
  const bool is_anchor = fragment.size() > 1 && fragment[1] != '/';
  const auto named = names_.find(resolved(base, reference).append(is_anchor ? fragment : ""));
  const Json* found = named == names_.end() ? nullptr : named->second;
  for (size_t slash = 1; found && !is_anchor && slash < fragment.size();) {
    const size_t end = std::min(fragment.find('/', slash + 1), fragment.size());
    found = child(*found, fragment.substr(slash + 1, end - slash - 1));
    slash = end;
  }
  return found;
}

std::string Document::place(const Json& part) {
  const Json* above = about(part).parent;
  if (!above) return "#";
  return place(*above) + "/" +
         (above->is_array() ? cat(&part - above->array().data()) : part.key());
}

}  // namespace qnn_llama::schema
