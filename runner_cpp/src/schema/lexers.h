// Read the characters and numbers of JSON a byte at a time. Each refuses the first byte after which
// no valid end is left.
#pragma once

#include <array>
#include <cstdint>

namespace qnn_llama::schema {

inline bool is_space(uint8_t byte) {
  return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

// A character of a string: UTF-8, an escape, or the two escapes of a surrogate pair.
class Character {
 public:
  struct Range {
    int32_t low, high;  // empty if low > high
  };

  // The caller looks for the closing quote.
  bool feed(uint8_t byte) {
    if (!whole() || byte >= 0x80 || byte == '\\') return feed_long(byte);
    value_ = byte;
    return byte >= 0x20;
  }
  // Whether the bytes so far end a character, which is then value().
  bool whole() const { return part_ == kNone; }
  char32_t value() const { return value_; }
  // The code points that an unfinished character may still become.
  std::array<Range, 2> ranges() const;

 private:
  enum Part : uint8_t { kNone, kUtf8, kEscape, kHex, kPairBackslash, kPairU, kPairHex };

  bool feed_long(uint8_t byte);
  bool feed_hex(uint8_t byte);
  Range completions(int bits) const;

  int32_t value_ = 0;
  uint16_t surrogate_ = 0;  // the first of a pair
  Part part_ = kNone;
  uint8_t left_ = 0, size_ = 0;  // bytes or digits to come; a UTF-8 sequence's bytes
};

// A number that a double can hold, with at most kMaxDigits before its point and after it.
class Number {
 public:
  static constexpr int kMaxDigits = 40;

  // After a refused byte it takes nothing more.
  bool feed(uint8_t byte);
  bool is_integer() const { return part_ == kZero || part_ == kWhole; }
  bool may_be_integer() const { return is_integer() || part_ == kMinus; }
  bool complete() const { return is_integer() || part_ == kFraction || part_ == kExponent; }

 private:
  enum Part : uint8_t {
    kFailed,
    kStart,
    kMinus,
    kZero,
    kWhole,
    kPoint,
    kFraction,
    kE,
    kSign,
    kExponent
  };

  Part after_digit(int digit);

  Part part_ = kStart;
  bool shrinks_ = false;                   // the exponent is negative
  uint8_t whole_digits_ = 0, digits_ = 0;  // the latter of the fraction, then of the exponent
  uint16_t exponent_ = 0;
};

}  // namespace qnn_llama::schema
