#include "schema/numbers.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <string>
#include <utility>

#include "base/error.h"

namespace qnn_llama::schema {
namespace {

constexpr auto kNone = std::u32string_view::npos;

// The shortest text of the double next to `value`.
std::string neighbour(double value, bool below) {
  const double next = std::nextafter(value, below ? -INFINITY : INFINITY);
  for (int precision = 15;; ++precision) {
    const std::string text = cat(std::setprecision(precision), next);
    if (precision == 17 || Json::parse(text).number() == next) return text;
  }
}

bool is_negative(std::u32string_view text) { return !text.empty() && text[0] == '-'; }

}  // namespace

Numbers::Numbers(uint64_t step) : step_(step), positive_{} {
  positive_.high.fill(9);
  negative_ = positive_;
  negative_.low[kFinest] = 1;
}

void Numbers::bound(const Json& limit, bool upper, bool exclusive) {
  std::string written = limit.text();
  // Clients read 0.99999999999999999 as 1, so a fraction must be a whole double inside the bound.
  if (const double size = std::abs(limit.number());
      exclusive && !step_ && size > 1e-40 && size < 1e40) {
    written = neighbour(limit.number(), upper);
    exclusive = false;
  }
  const std::u32string text(written.begin(), written.end());
  Digits size = magnitude(text);
  const bool negative = is_negative(text) && size != Digits{};
  const bool is_cut = std::exchange(size.back(), 0) || size[0];
  Interval& own = negative ? negative_ : positive_;
  Interval& opposite = negative ? positive_ : negative_;
  const auto clear = [](Interval& side) { side.low.fill(9), side.high.fill(0); };
  if (upper == negative) {  // the bound keeps numbers away from 0
    clear(opposite);
    if (size[0]) return clear(own);
    if (exclusive || is_cut) add(size, kFinest, 1);
    own.low = std::max(own.low, size);
  } else if (size[0] || (exclusive && !is_cut)) {
    decrement(size) ? void(own.high = std::min(own.high, size)) : clear(own);
  } else {
    own.high = std::min(own.high, size);
  }
}

bool Numbers::empty() const { return !meets(positive_, {}, 1) && !meets(negative_, {}, 1); }

bool Numbers::contains(std::u32string_view text) const {
  const Digits size = magnitude(text);
  const Interval& side = is_negative(text) && size != Digits{} ? negative_ : positive_;
  return size >= side.low && size <= side.high && (step_ <= 1 || (!size[0] && !remainder(size)));
}

bool Numbers::can_start_with(std::u32string_view text) const {
  // Further digits of an exponent only move the number further the same way.
  if (text.find_first_of(U"eE") != kNone) return contains(text);
  const Interval& side = is_negative(text) ? negative_ : positive_;
  if (is_negative(text)) text.remove_prefix(1);
  if (text.empty()) return meets(side, {}, 1);
  Digits low = magnitude(text);
  const size_t point = text.find('.');
  if (point != kNone) return meets(side, low, kUnits + text.size() - point);
  if (text == U"0") return meets(side, low, kUnits + 1);
  for (int more = 0; low[0] == 0 && low <= side.high; ++more) {  // digits before the point
    if (meets(side, low, kUnits + 1 - more)) return true;
    std::rotate(low.begin(), low.begin() + 1, low.end());
  }
  return false;
}

// Whether `side` has one of the magnitudes that are `low` with any digits from `first_free` on.
bool Numbers::meets(const Interval& side, Digits low, int first_free) const {
  Digits high = low;
  std::fill(high.begin() + first_free, high.end() - 1, 9);
  low = std::max(low, side.low);
  high = std::min(high, side.high);
  if (low > high || step_ == 0) return low <= high;
  if (std::any_of(low.begin() + kUnits + 1, low.end(), [](uint8_t digit) { return digit; })) {
    std::fill(low.begin() + kUnits + 1, low.end(), 0);
    add(low, kUnits, 1);
  }
  if (step_ > 1) add(low, kUnits, (step_ - remainder(low)) % step_);
  return low <= high;
}

// Also reads the start of a number.
Numbers::Digits Numbers::magnitude(std::u32string_view text) {
  if (is_negative(text)) text.remove_prefix(1);
  const std::u32string_view digits = text.substr(0, text.find_first_of(U"eE"));
  int exponent = 0;
  for (const char32_t c : text.substr(digits.size())) {
    if (c >= '0' && c <= '9') exponent = std::min<int>(10 * exponent + (c - '0'), 1'000'000);
  }
  if (text.find('-') != kNone) exponent = -exponent;
  int place = kUnits + 1 - int(std::min(digits.find('.'), digits.size())) - exponent;
  Digits size{};
  for (const char32_t c : digits) {
    if (c == '.') continue;
    if (c != '0' && place < 1) return {1};
    if (c != '0') place > kFinest ? size.back() = 1 : size[place] = c - '0';
    ++place;
  }
  return size;
}

void Numbers::add(Digits& digits, int place, uint64_t amount) {
  for (; amount > 0 && place >= 0; --place) {
    amount += digits[place];
    digits[place] = amount % 10;
    amount /= 10;
  }
}

// Takes off one in the finest place. Returns false for 0.
bool Numbers::decrement(Digits& digits) {
  int place = kFinest;
  for (; place >= 0 && digits[place] == 0; --place) digits[place] = 9;
  if (place >= 0) --digits[place];
  return place >= 0;
}

uint64_t Numbers::remainder(const Digits& digits) const {
  uint64_t rest = 0;
  for (int place = 0; place <= kUnits; ++place) rest = (rest * 10 + digits[place]) % step_;
  return rest;
}

}  // namespace qnn_llama::schema
