#include "generate/guesser.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "generate/block_maxima.h"

namespace qnn_llama {
namespace {

struct Source {
  float trust, patience;
};

constexpr Source kLearnt[] = {{0.3f, 2}, {1.5f, 1}, {3, 0.5f}, {5, 0.5f}};
constexpr Source kStored[] = {{0.2f, 1}, {1.5f, 2}, {2, 2}, {2, 2}};
constexpr Source kPlace = {0.7f, 0.2f};
constexpr float kDoubt = 0.3f;
constexpr float kCopyTrust = 0.5f;
constexpr float kCopyPower = 2;
constexpr float kSharpness = 1;
constexpr float kFloor = 0.1f;
constexpr float kPlausiblePower = 0.5f;
constexpr size_t kLongestMatch = 16, kMostVotes = 128;
constexpr uint32_t kPlaceKey = 0x5bd1e995;

std::string_view table(const Manifest& manifest) {
  return manifest.sections.count("guesses") ? manifest.section("guesses") : "";
}

}  // namespace

Guesser::Guesser(const Manifest& manifest, int context)
    : vocab_size_(manifest.vocab_size),
      logit_scale_(manifest.logits.scale),
      stored_(table(manifest)),
      text_(context + kMaxTreeSize),
      maxima_(block_count(vocab_size_)) {
  votes_.reserve(kMostVotes);
  frontier_.reserve(kMaxTreeSize * kMostVotes);
}

Tree Guesser::plant(const std::vector<int32_t>& text) {
  std::copy(text.begin(), text.end(), text_.begin());
  root_ = text.size() - 1;
  return Tree(text.back());
}

// Puts a row's path after the root, and returns the size of that text.
size_t Guesser::follow(const Tree& tree, int row) {
  for (int at = row; at > 0; at = tree.parents[at]) text_[root_ + tree.depths[at]] = tree.ids[at];
  return root_ + tree.depths[row] + 1;
}

double Guesser::grow(Tree& tree, int size, int depth, const int32_t* forced, size_t forced_count) {
  const auto less = [](const Guess& a, const Guess& b) { return a.chance < b.chance; };
  while (tree.size < std::min({size, depth + 1, int(forced_count) + 1})) {
    tree.add(tree.size - 1, forced[tree.size - 1]);
  }
  double expected = tree.size - 1;
  frontier_.clear();
  for (float chance = 1; tree.size < size;) {
    const int newest = tree.size - 1;
    if (tree.depths[newest] < depth) {
      predict(follow(tree, newest));
      for (const Guess& guess : votes_) {
        frontier_.push_back({chance * guess.chance, guess.id, newest});
        std::push_heap(frontier_.begin(), frontier_.end(), less);
      }
    }
    if (frontier_.empty()) break;
    std::pop_heap(frontier_.begin(), frontier_.end(), less);
    tree.add(frontier_.back().parent, frontier_.back().id);
    expected += chance = frontier_.back().chance;
    frontier_.pop_back();
  }
  return expected;
}

void Guesser::predict(size_t size) {
  votes_.clear();
  float total = kDoubt;
  total += vote(learnt_.find(longer_key(kPlaceKey, size)), kPlace.trust, kPlace.patience);
  uint32_t key = 0;
  for (size_t n = 0; n < std::min(std::size(kLearnt), size + 1); ++n) {
    if (n > 0) key = longer_key(key, text_[size - n]);
    total += vote(learnt_.find(key), kLearnt[n].trust, kLearnt[n].patience);
    total += vote(stored_.find(key), kStored[n].trust, kStored[n].patience);
  }
  total += vote_for_copies(size);
  for (Guess& guess : votes_) guess.chance /= total;
}

float Guesser::vote_for_copies(size_t size) {
  Followers copies;
  size_t longest = 0;
  for (size_t end = size - 1; end > 0; --end) {
    const size_t most = std::min(end, kLongestMatch);
    size_t length = 0;
    while (length < most && text_[end - 1 - length] == text_[size - 1 - length]) ++length;
    if (length == 0) continue;
    longest = std::max(longest, length);
    copies.add({1, {text_[end]}, {1}}, float(length * length * length));
  }
  return vote(copies, kCopyTrust * std::pow(float(longest), kCopyPower), 0);
}

float Guesser::vote(const Followers& followers, float trust, float patience) {
  if (followers.rows == 0) return 0;
  const float share = trust / (followers.rows + patience);
  for (size_t i = 0; i < Followers::kSize; ++i) {
    vote(followers.ids[i], share * followers.weights[i]);
  }
  return share * followers.rows;
}

void Guesser::vote(int32_t id, float weight) {
  if (weight == 0 || id >= vocab_size_) return;
  const auto same = [id](const Guess& guess) { return guess.id == id; };
  const auto found = std::find_if(votes_.begin(), votes_.end(), same);
  found == votes_.end() ? votes_.push_back({weight, id, 0}) : void(found->chance += weight);
}

void Guesser::learn(const Tree& tree, int row, const uint16_t* logits, bool held) {
  const Followers& top = rows_[row] = likeliest(logits);
  float plausible = 1;
  if (!held) {
    const Followers& before = rows_[tree.parents[row]];
    const size_t at =
        std::find(before.ids.begin(), before.ids.end(), tree.ids[row]) - before.ids.begin();
    const float chance = at < Followers::kSize ? before.weights[at] : 0;
    plausible = plausible_[tree.parents[row]] * (kFloor + std::pow(chance, kPlausiblePower));
  }
  plausible_[row] = plausible;
  const size_t size = follow(tree, row);
  learnt_.add(longer_key(kPlaceKey, size), top, plausible);
  uint32_t key = 0;
  for (size_t n = 0; n < std::min(std::size(kLearnt), size + 1); ++n) {
    if (n > 0) key = longer_key(key, text_[size - n]);
    learnt_.add(key, top, plausible);
  }
}

// The top tokens lie in the blocks with the largest maxima.
Followers Guesser::likeliest(const uint16_t* logits) {
  std::array<uint16_t, Followers::kSize> floors{};
  block_maxima(logits, vocab_size_, maxima_.data());
  std::partial_sort_copy(maxima_.begin(), maxima_.end(), floors.begin(), floors.end(),
                         std::greater<>());
  Followers top{1};
  float* lightest = top.weights.data();
  for (size_t block = 0; block < maxima_.size(); ++block) {
    if (maxima_[block] < floors.back() || maxima_[block] <= *lightest) continue;
    const size_t end = std::min<size_t>((block + 1) * kLogitBlock, vocab_size_);
    for (size_t id = block * kLogitBlock; id < end; ++id) {
      if (logits[id] < floors.back() || logits[id] <= *lightest) continue;
      top.ids[lightest - top.weights.data()] = id;
      *lightest = logits[id];
      lightest = std::min_element(top.weights.begin(), top.weights.end());
    }
  }
  float sum = 0;
  for (float& weight : top.weights) {
    if (weight > 0) sum += weight = std::exp((weight - floors[0]) * logit_scale_ * kSharpness);
  }
  for (float& weight : top.weights) weight /= std::max(sum, 1.f);
  return top;
}

}  // namespace qnn_llama
