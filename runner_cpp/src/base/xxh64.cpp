#include "base/xxh64.h"

#include "base/bytes.h"

namespace qnn_llama {
namespace {

constexpr uint64_t kPrime1 = 0x9E3779B185EBCA87;
constexpr uint64_t kPrime2 = 0xC2B2AE3D27D4EB4F;
constexpr uint64_t kPrime3 = 0x165667B19E3779F9;
constexpr uint64_t kPrime4 = 0x85EBCA77C2B2AE63;
constexpr uint64_t kPrime5 = 0x27D4EB2F165667C5;

uint64_t rotate(uint64_t value, int bits) { return value << bits | value >> (64 - bits); }
uint64_t mix(uint64_t lane, uint64_t word) { return rotate(lane + word * kPrime2, 31) * kPrime1; }

}  // namespace

Xxh64::Xxh64() : lanes_{kPrime1 + kPrime2, kPrime2, 0, 0 - kPrime1}, tail_{} {}

void Xxh64::consume(const char* bytes, size_t stripes) {
  // Locals stay in registers; members could alias `bytes`.
  uint64_t a = lanes_[0], b = lanes_[1], c = lanes_[2], d = lanes_[3];
  for (; stripes > 0; --stripes, bytes += kStripe) {
    a = mix(a, load<uint64_t>(bytes));
    b = mix(b, load<uint64_t>(bytes + 8));
    c = mix(c, load<uint64_t>(bytes + 16));
    d = mix(d, load<uint64_t>(bytes + 24));
  }
  lanes_[0] = a, lanes_[1] = b, lanes_[2] = c, lanes_[3] = d;
}

Xxh64& Xxh64::update(std::string_view bytes) {
  const size_t held = size_ % kStripe;
  size_ += bytes.size();
  if (held > 0) {
    const size_t taken = bytes.copy(tail_ + held, kStripe - held);
    if (held + taken < kStripe) return *this;
    consume(tail_, 1);
    bytes.remove_prefix(taken);
  }
  consume(bytes.data(), bytes.size() / kStripe);
  bytes.copy(tail_, kStripe, bytes.size() / kStripe * kStripe);
  return *this;
}

uint64_t Xxh64::digest() const {
  uint64_t hash = kPrime5;
  if (size_ >= kStripe) {
    hash =
        rotate(lanes_[0], 1) + rotate(lanes_[1], 7) + rotate(lanes_[2], 12) + rotate(lanes_[3], 18);
    for (const uint64_t lane : lanes_) hash = (hash ^ mix(0, lane)) * kPrime1 + kPrime4;
  }
  hash += size_;
  const char* at = tail_;
  const char* const end = tail_ + size_ % kStripe;
  for (; end - at >= 8; at += 8) {
    hash = rotate(hash ^ mix(0, load<uint64_t>(at)), 27) * kPrime1 + kPrime4;
  }
  for (; end - at >= 4; at += 4) {
    hash = rotate(hash ^ load<uint32_t>(at) * kPrime1, 23) * kPrime2 + kPrime3;
  }
  for (; at < end; ++at) hash = rotate(hash ^ load<uint8_t>(at) * kPrime5, 11) * kPrime1;
  hash = (hash ^ hash >> 33) * kPrime2;
  hash = (hash ^ hash >> 29) * kPrime3;
  return hash ^ hash >> 32;
}

}  // namespace qnn_llama
