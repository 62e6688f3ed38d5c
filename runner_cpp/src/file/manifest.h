// The part of the manifest that drives the runner, checked. llm/artifact/README.md explains each
// field.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "qnn_llama.h"

namespace qnn_llama {

// The libraries are for the emulator, the device's ARM cores and its NPU. Any may be empty.
struct OpPackage {
  std::string name;
  std::string interface;
  std::string host_library, cpu_library, htp_library;
};

struct Target {
  std::string soc;
  int htp;
  std::string qnn_version;
  bool emulator;
  std::vector<OpPackage> op_packages;
};

struct Segment {
  std::string method;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
};

struct Step {
  int tokens;
  int context;
  int slots;
  std::string output;
  std::vector<Segment> segments;
  double cycles;             // the compiler's estimate, or 0
  size_t finish = 0;         // how many of the last segments compute nothing but `output`
  bool whole_state = false;  // recurrent layers return their state, and not each token's change
};

struct Head {
  int tokens;
  std::string method;
  double cycles;
};

struct CacheEntry {
  std::string name;
  std::string update;
  size_t outer;
  size_t inner;
  size_t bytes;
  uint16_t fill;

  size_t slot_bytes() const { return outer * inner * bytes; }
};

// The names of a recurrent layer's buffers, and its sizes in elements of 16 bits.
struct RecurrentLayer {
  std::string state, update, window, window_update;
  uint16_t fill;  // of the window
  size_t heads, key_heads, key_dim, value_dim, taps;

  size_t channels() const { return 2 * key_heads * key_dim + heads * value_dim; }
  size_t window_size() const { return (taps - 1) * channels(); }
  size_t state_size() const { return heads * key_dim * value_dim; }
  size_t change_size() const { return key_heads * key_dim + heads * (value_dim + 2); }
  size_t update_size(const Step& step) const {
    return step.whole_state ? state_size() : step.tokens * change_size();
  }
  size_t packed_bytes() const { return 2 * (window_size() + state_size()); }
};

// One of the graphs' inputs for an adapter.
struct Factor {
  static constexpr char kZero = '\x80';

  std::string name;
  size_t bytes;
};

// What differs between the base model and each adapter.
struct Variant {
  std::string adapter;       // its name; empty for the base model
  std::string_view factors;  // each in turn; the base model has zeros
  std::string_view prefix_cache, prefix_state, prefix_logits;
};

struct MaskValues {
  uint16_t visible;
  uint16_t hidden;
};

struct LogitFormat {
  int size;   // of a row
  int count;  // the model's own
  float scale;
  int zero_point;
};

// The 8-bit rows from which the likeliest tokens get their logits.
struct Rescoring {
  size_t candidates;
  size_t width;
  double factor;
  std::string_view rows, scales, offsets;  // int8 [count, width], float32 [count], int32 [count]
};

struct Matrix {
  size_t outputs, inputs;
  std::string_view values, scales, biases;  // int8 [outputs, inputs], and float32 [outputs] twice
};

struct DrafterWeights {
  struct Layer {
    Matrix up, down;
  };

  int rows;        // of a tree, for which it runs
  int zero_point;  // of the head's input
  Matrix embedding, entry;
  std::vector<Layer> layers;
  Matrix head;
  std::string_view ids;  // uint32, for each of the head's outputs but the last
};

// What an embedder or a reranker has in the place of a head.
struct Readout {
  enum Pooling { kLast, kMean, kWeightedMean };
  struct Prompt {
    std::string text;
    int skipped;  // tokens at the start of a sequence that pooling leaves out
  };

  bool reranks;
  Pooling pooling;
  bool tanh, normalize;
  int max_tokens;
  std::vector<int32_t> start_ids, end_ids;
  std::map<std::string, Prompt> prompts;  // "" is the default one
  size_t size, hidden;
  int zero_point;  // of a step's output
  double epsilon;
  std::string_view matrix, prefix_hidden;  // float32 [size, hidden + 1] and [hidden]
};

struct Manifest {
  // Sections point into `body`. Throws Error(Code::kBadFile).
  static Manifest parse(std::string_view json, std::string_view body);

  std::string_view section(const std::string& name) const;
  // The tokens that the cache must have room for.
  int cache_slots() const;
  // Of the cache, for one token.
  size_t slot_bytes() const;
  // Of all recurrent layers.
  size_t state_bytes() const;
  // Throws Error for an id that the model lacks.
  void check_ids(const std::vector<int32_t>& ids) const;
  bool is_stop_id(int32_t id) const;
  // The variant of an adapter's name or of the model's own, or null.
  const Variant* find_variant(const std::string& wanted) const;
  // The same, but it throws Error. `asker` has given the name.
  const Variant& variant(const std::string& wanted, const std::string& asker) const;
  const Variant& base() const { return variants[0]; }

  std::string name;  // the model's
  std::map<std::string, std::string_view> sections;
  Target target;

  int32_t prefix_id;
  std::optional<int32_t> bos_id;  // what the tokenizer puts before a text
  std::vector<int32_t> stop_ids;
  int32_t vocab_size;
  qnn_llama_sampling sampling;
  std::optional<Json> chat;

  std::vector<CacheEntry> cache;
  std::vector<RecurrentLayer> recurrent;
  std::vector<Factor> factors;
  std::vector<Variant> variants;  // the base model, and then each adapter
  std::vector<std::string>
      earlier_files;  // the identities, in hex, of this one with fewer adapters
  MaskValues mask;
  LogitFormat logits;
  std::optional<Rescoring> rescoring;
  std::optional<DrafterWeights> drafter;
  std::optional<Readout> readout;
  std::vector<Step> steps;  // by tokens, then by context; for a readout, by context alone
  std::vector<Head> heads;  // by tokens; the first takes one. A readout has none
  // For a first token other than the prefix. It has no mask and no slots. It takes one token,
  // but for a readout, where each of its rows starts a text.
  std::optional<Step> opening;
};

}  // namespace qnn_llama
