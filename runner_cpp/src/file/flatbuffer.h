// Reads the tables of a FlatBuffer. Every access is checked, and throws Error(Code::kBadFile).
//
// A table starts with the signed distance back to its vtable. That holds two sizes and then, for
// each field in the order of the schema, its 16-bit offset in the table, or 0 if it has its
// default. A table, string or vector in a field is a 32-bit offset from that field. The last two
// start with their length.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/bytes.h"
#include "base/error.h"

namespace qnn_llama {

class FlatTable {
 public:
  static FlatTable root(std::string_view buffer) { return FlatTable(buffer, 0).followed(0); }

  // A field that is absent gives zero or nothing.
  template <typename T>
  T number(int field) const {
    const size_t at = place(field);
    return at ? read<T>(at) : T();
  }

  FlatTable table(int field) const {
    require(place(field) != 0);
    return followed(place(field));
  }

  std::string_view string(int field) const { return elements(field, 1); }

  std::vector<int32_t> integers(int field) const {
    std::vector<int32_t> result;
    const std::string_view bytes = elements(field, 4);
    for (size_t i = 0; i < bytes.size(); i += 4) result.push_back(load<int32_t>(&bytes[i]));
    return result;
  }

  std::vector<FlatTable> tables(int field) const {
    std::vector<FlatTable> result;
    const std::string_view bytes = elements(field, 4);
    for (size_t i = 0; i < bytes.size(); i += 4) {
      result.push_back(followed(&bytes[i] - buffer_.data()));
    }
    return result;
  }

 private:
  FlatTable(std::string_view buffer, size_t start) : buffer_(buffer), start_(start) {}

  static void require(bool sound) {
    if (!sound) throw Error(Code::kBadFile, "its ExecuTorch program is invalid");
  }

  template <typename T>
  T read(size_t at) const {
    require(at <= buffer_.size() && sizeof(T) <= buffer_.size() - at);
    return load<T>(buffer_.data() + at);
  }

  FlatTable followed(size_t at) const { return {buffer_, at + read<uint32_t>(at)}; }

  size_t place(int field) const {
    const size_t vtable = start_ - read<int32_t>(start_), entry = 4 + 2 * field;
    const uint16_t offset = entry < read<uint16_t>(vtable) ? read<uint16_t>(vtable + entry) : 0;
    return offset ? start_ + offset : 0;
  }

  std::string_view elements(int field, size_t width) const {
    if (!place(field)) return {};
    const size_t start = table(field).start_, bytes = read<uint32_t>(start) * width;
    require(bytes <= buffer_.size() - start - 4);
    return buffer_.substr(start + 4, bytes);
  }

  std::string_view buffer_;
  size_t start_;
};

}  // namespace qnn_llama
