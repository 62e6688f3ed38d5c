// The numbers between bounds, judged by their decimal text and so without rounding.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "base/json.h"
#include "schema/lexers.h"

namespace qnn_llama::schema {

class Numbers {
 public:
  static constexpr uint64_t kMaxStep = 1'000'000'000'000'000;

  // The multiples of `step`, or with 0 all numbers.
  explicit Numbers(uint64_t step);

  void bound(const Json& limit, bool upper, bool exclusive);

  bool empty() const;
  // `text` is a JSON number.
  bool contains(std::u32string_view text) const;
  // `text` is the start of one. An exponent does not help a number into the bounds, or else a model
  // that writes 150 where 100 is the most would be led on to 150e-1.
  bool can_start_with(std::u32string_view text) const;

 private:
  // A magnitude in fixed point. The first digit is 1 for what is too large, and the last is 1 where
  // further digits are cut off. So magnitudes compare as their arrays do.
  using Digits = std::array<uint8_t, 2 * Number::kMaxDigits + 2>;
  static constexpr int kUnits = Number::kMaxDigits, kFinest = 2 * Number::kMaxDigits;  // places

  struct Interval {
    Digits low, high;
  };

  static Digits magnitude(std::u32string_view text);
  static void add(Digits& digits, int place, uint64_t amount);
  static bool decrement(Digits& digits);
  uint64_t remainder(const Digits& digits) const;
  bool meets(const Interval& side, Digits low, int first_free) const;

  uint64_t step_;
  Interval positive_, negative_;  // the magnitudes on each side; 0 is positive
};

}  // namespace qnn_llama::schema
