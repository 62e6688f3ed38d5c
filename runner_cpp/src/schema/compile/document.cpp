#include "schema/compile/document.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"

namespace qnn_llama::schema {
namespace {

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

// An address and a relative reference to it both end in this.
std::string_view file_name(std::string_view address) {
  address = address.substr(0, address.find('#'));
  return address.substr(address.rfind('/') + 1);
}

}  // namespace

void Document::index(const Json& part) {
  if (!part.is_array() && !part.is_object()) return;
  if (const std::string_view id = id_of(part); !id.empty()) {
    names_.emplace(id[0] == '#' ? id : id.substr(0, id.find('#')), &part);
    if (id[0] != '#') names_.emplace(file_name(id), &part);
  }
  for (const Json& child : part.is_array() ? part.array() : part.members()) {
    if (child.key() == "$anchor" && child.is_string()) names_.emplace("#" + child.string(), &part);
    parents_[&child] = &part;
    index(child);
  }
}

const Json* Document::parent(const Json& part) {
  if (parents_.empty()) index(root_);
  return &part == &root_ ? nullptr : parents_.at(&part);
}

const Json* Document::target(const Json& reference) {
  const std::string_view text = reference.string();
  const std::string_view address = text.substr(0, text.find('#')),
                         fragment = text.substr(address.size());
  const Json* around = parent(reference);
  if (!address.empty()) {
    auto named = names_.find(address);
    if (named == names_.end() && address.find(':') == address.npos)
      named = names_.find(file_name(address));
    return named == names_.end() ? nullptr : inside(*named->second, fragment);
  }
  // A pointer starts at the nearest schema with an id. Many generators mean the root all the same.
  for (; around != &root_; around = parent(*around)) {
    if (file_name(id_of(*around)).empty()) continue;
    if (const Json* found = inside(*around, fragment)) return found;
  }
  return inside(root_, fragment);
}

// `fragment` is empty, or # and then an anchor or a JSON Pointer.
const Json* Document::inside(const Json& resource, std::string_view fragment) const {
  if (fragment.size() > 1 && fragment[1] != '/') {
    const auto named = names_.find(fragment);
    return named == names_.end() ? nullptr : named->second;
  }
  const Json* found = &resource;
  for (size_t slash = 1; found && slash < fragment.size();) {
    const size_t end = std::min(fragment.find('/', slash + 1), fragment.size());
    found = child(*found, fragment.substr(slash + 1, end - slash - 1));
    slash = end;
  }
  return found;
}

std::string Document::place(const Json& part) {
  const Json* above = parent(part);
  if (!above) return "#";
  return place(*above) + "/" +
         (above->is_array() ? cat(&part - above->array().data()) : part.key());
}

}  // namespace qnn_llama::schema
