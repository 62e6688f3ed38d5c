#include "schema/lexers.h"

#include <algorithm>
#include <string_view>

namespace qnn_llama::schema {
namespace {

using Range = Character::Range;

constexpr Range kEmpty = {1, 0}, kAll = {0, 0x10FFFF};
constexpr Range kSurrogates = {0xD800, 0xDFFF}, kLeading = {0xD800, 0xDBFF},
                kTrailing = {0xDC00, 0xDFFF};
constexpr Range kOfUtf8Size[] = {
    kEmpty, kEmpty, {0x80, 0x7FF}, {0x800, 0xFFFF}, {0x10000, 0x10FFFF}};

Range operator&(Range a, Range b) { return {std::max(a.low, b.low), std::min(a.high, b.high)}; }
bool is_empty(Range range) { return range.low > range.high; }
bool within(Range inner, Range outer) { return inner.low >= outer.low && inner.high <= outer.high; }

Range paired(Range leading, Range trailing) {
  if (is_empty(leading) || is_empty(trailing)) return kEmpty;
  const auto join = [](int32_t first, int32_t second) {
    return 0x10000 + (first - kLeading.low) * 0x400 + (second - kTrailing.low);
  };
  return {join(leading.low, trailing.low), join(leading.high, trailing.high)};
}

}  // namespace

bool Character::feed_long(uint8_t byte) {
  switch (part_) {
    case kNone:
      if (byte == '\\') return part_ = kEscape, true;
      if (byte < 0xC0 || byte >= 0xF8) return false;
      part_ = kUtf8;
      size_ = byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
      left_ = size_ - 1;
      value_ = byte & (0x3F >> left_);
      return !is_empty(ranges()[0]);
    case kUtf8: {
      value_ = value_ << 6 | (byte & 0x3F);
      --left_;
      const Range range = ranges()[0];
      if (left_ == 0) part_ = kNone;
      return (byte & 0xC0) == 0x80 && !is_empty(range) && !within(range, kSurrogates);
    }
    case kEscape:
      if (const size_t i = std::string_view("\"\\/bfnrt").find(byte); i != std::string_view::npos) {
        value_ = "\"\\/\b\f\n\r\t"[i];
        return part_ = kNone, true;
      }
      [[fallthrough]];
    case kPairU:
      part_ = part_ == kEscape ? kHex : kPairHex;
      value_ = 0, left_ = 4;
      return byte == 'u';
    case kPairBackslash:
      part_ = kPairU;
      return byte == '\\';
    default:
      return feed_hex(byte);
  }
}

bool Character::feed_hex(uint8_t byte) {
  const size_t digit = std::string_view("0123456789abcdefABCDEF").find(byte);
  if (digit == std::string_view::npos) return false;
  value_ = value_ * 16 + static_cast<int32_t>(digit < 16 ? digit : digit - 6);
  --left_;
  const Range units = completions(4);
  if (part_ == kHex ? within(units, kTrailing) : is_empty(units & kTrailing)) return false;
  if (left_ > 0) return true;
  if (within(units, kLeading)) {
    surrogate_ = value_;
    part_ = kPairBackslash;
  } else {
    if (part_ == kPairHex) value_ = ranges()[0].low;
    part_ = kNone;
  }
  return true;
}

// The values after all that is left has come, at `bits` each.
Range Character::completions(int bits) const {
  return {value_ << bits * left_, ((value_ + 1) << bits * left_) - 1};
}

std::array<Range, 2> Character::ranges() const {
  switch (part_) {
    case kUtf8:
      return {completions(6) & kOfUtf8Size[size_], kEmpty};
    case kHex:
      return {completions(4), paired(completions(4) & kLeading, kTrailing)};
    case kPairBackslash:
    case kPairU:
      return {paired({surrogate_, surrogate_}, kTrailing), kEmpty};
    case kPairHex:
      return {paired({surrogate_, surrogate_}, completions(4) & kTrailing), kEmpty};
    default:
      return {kAll, kEmpty};
  }
}

bool Number::feed(uint8_t byte) {
  if (byte >= '0' && byte <= '9') {
    part_ = after_digit(byte - '0');
  } else if (byte == '-' && part_ == kStart) {
    part_ = kMinus;
  } else if (byte == '.' && is_integer()) {
    part_ = kPoint;
  } else if ((byte == 'e' || byte == 'E') && (is_integer() || part_ == kFraction)) {
    part_ = kE, digits_ = 0;
  } else if ((byte == '-' || byte == '+') && part_ == kE) {
    part_ = kSign, shrinks_ = byte == '-';
  } else {
    part_ = kFailed;
  }
  return part_ != kFailed;
}

Number::Part Number::after_digit(int digit) {
  switch (part_) {
    case kStart:
    case kMinus:
      if (digit == 0) return kZero;
      [[fallthrough]];
    case kWhole:
      return ++whole_digits_ <= kMaxDigits ? kWhole : kFailed;
    case kPoint:
    case kFraction:
      return ++digits_ <= kMaxDigits ? kFraction : kFailed;
    case kE:
    case kSign:
    case kExponent:
      exponent_ = exponent_ * 10 + digit;
      return ++digits_ <= 3 && (shrinks_ || whole_digits_ + exponent_ <= 308) ? kExponent : kFailed;
    default:
      return kFailed;
  }
}

}  // namespace qnn_llama::schema
