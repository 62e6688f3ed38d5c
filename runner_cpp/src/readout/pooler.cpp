#include "readout/pooler.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/bytes.h"
#include "base/error.h"
#include "engine/fill.h"

namespace qnn_llama {

Pooler::Pooler(const Manifest& manifest, Program& program)
    : manifest_(manifest),
      readout_(*manifest.readout),
      workspace_(manifest, program),
      cache_(workspace_.cache(manifest)) {}

std::vector<State> Pooler::pool(const std::vector<Sequence>& sequences, int skipped,
                                const std::vector<const Step*>& steps,
                                const std::atomic<bool>& cancelled) {
  steps_ = steps, cancelled_ = &cancelled, skipped_ = skipped, shared_ = 0;
  cache_.truncate(0);
  std::vector<Reading> texts;
  for (const Sequence& ids : sequences) texts.push_back({&ids, lead_of(ids), int(ids.size())});

  if (const int shared = shared_start(texts)) {
    std::vector<Reading> start = {texts[0]};
    start[0].end = shared;
    read(start);  // it is unfinished, so it stays in the cache
    shared_ = shared;
    for (Reading& text : texts) {
      text.done = shared, text.sum = start[0].sum, text.weight = start[0].weight;
    }
  }
  read(texts);

  std::vector<State> states;
  for (Reading& text : texts) {
    text.sum.resize(readout_.hidden);
    for (float& value : text.sum) value /= std::max(text.weight, 1.0f);
    states.push_back(std::move(text.sum));
  }
  return states;
}

// As in the generator: the first token is an attention sink, and so is each repeat of it.
int Pooler::lead_of(const Sequence& ids) const {
  if (!manifest_.opening && ids[0] != manifest_.prefix_id) {
    throw Error(Code::kBadFile, "the file has no opening step, and a text lacks the prefix");
  }
  const int run = std::adjacent_find(ids.begin(), ids.end(), std::not_equal_to()) - ids.begin();
  return manifest_.opening ? std::min({run + 1, int(ids.size()), steps_.back()->slots}) : 1;
}

// Each text keeps a token of its own. The start is of no use unless it holds all of their leads.
int Pooler::shared_start(const std::vector<Reading>& texts) const {
  int size = texts.size() > 1 ? steps_.back()->slots : 0, lead = 0;
  for (const Reading& text : texts) {
    const Sequence &ids = *text.ids, &first = *texts[0].ids;
    const auto differs = std::mismatch(ids.begin(), ids.end() - 1, first.begin(), first.end());
    size = std::min<int>(size, differs.first - ids.begin());
    lead = std::max(lead, text.lead);
  }
  return size >= lead ? size : 0;
}

// Before each chunk the cache holds the shared start, and then any text that has not ended.
void Pooler::read(std::vector<Reading>& texts) {
  std::vector<Row> rows;
  for (Reading *next = texts.data(), *last = next + texts.size(); next < last;) {
    const int past = std::max(next->done, next->lead);
    const auto holds = [&](const Step* step) { return step->slots >= past; };
    const Step& step = **std::find_if(steps_.begin(), steps_.end() - 1, holds);
    rows.clear();
    next = fill_chunk(step, next, last, rows);
    if (rows.empty()) continue;
    run(step, rows);
    keep_unfinished(step, rows);
  }
}

// Returns the first text that is still to be read after these rows.
Pooler::Reading* Pooler::fill_chunk(const Step& step, Reading* text, Reading* last,
                                    std::vector<Row>& rows) {
  for (; text < last && int(rows.size()) < step.tokens; ++text) {
    if (text->done < text->lead) open(text, last);
    if (text->done == int(text->ids->size())) {
      text->lead_slots.clear();
      continue;
    }
    if (text->first_slot < 0) {
      if (cache_.size() + int(text->lead_slots.size()) > step.slots) break;
      place(*text);
    }
    // A text that goes on must stop where the last step can take it up.
    const int left = text->end - text->done, room = step.tokens - int(rows.size());
    const int count = left <= room ? left : std::min(room, steps_.back()->slots - text->done);
    for (int i = 0; i < count; ++i) rows.push_back({text, text->done + i});
    if (count < left) {
      if (count == 0) text->first_slot = -1;  // it starts anew, with the next chunk
      break;
    }
  }
  return text;
}

// Runs the lead of the first text, and of as many others as fill the same opening steps.
void Pooler::open(Reading* text, Reading* last) {
  std::vector<Row> rows;
  const size_t width = manifest_.opening ? manifest_.opening->tokens : 1;
  for (const Reading* first = text; text < last; ++text) {
    if (text > first && rows.size() + text->lead > width) break;
    if ((*text->ids)[0] == manifest_.prefix_id) {
      State stored(readout_.hidden);
      readout_.prefix_hidden.copy(reinterpret_cast<char*>(stored.data()), 4 * stored.size());
      add(*text, text->done++, stored);
      text->lead_slots.emplace_back(manifest_.base().prefix_cache);
    }
    for (int at = text->done; at < text->lead; ++at) rows.push_back({text, at});
  }
  for (size_t start = 0; start < rows.size(); start += width) {
    const auto first = rows.begin() + start;
    const std::vector<Row> some(first, first + std::min(width, rows.size() - start));
    run(*manifest_.opening, some);
    for (size_t row = 0; row < some.size(); ++row) {
      some[row].text->lead_slots.push_back(packed_slot(*manifest_.opening, row));
    }
  }
}

void Pooler::place(Reading& text) {
  text.first_slot = cache_.size();
  for (const std::string& slot : text.lead_slots) cache_.append_packed(slot.data(), 1, 1);
}

void Pooler::keep_unfinished(const Step& step, const std::vector<Row>& rows) {
  Reading& text = *rows.back().text;
  std::vector<int> own;
  for (size_t row = 0; row < rows.size(); ++row) {
    if (rows[row].text == &text) own.push_back(row);
    if (rows[row].text->done == int(rows[row].text->ids->size()))
      rows[row].text->lead_slots.clear();
  }
  if (text.done == int(text.ids->size())) return cache_.truncate(shared_);
  if (own.size() < rows.size()) {  // it began in this chunk, behind others
    cache_.truncate(shared_);
    place(text);
  }
  cache_.append(own.data(), own.size(), step.tokens);
}

// Adds the rows' states to their texts.
void Pooler::run(const Step& step, const std::vector<Row>& rows) {
  if (*cancelled_) throw Error(Code::kInvalidArgument, "the request was cancelled");
  const BoundStep& bound = workspace_.steps.at(&step);
  for (int i = 0; i < step.tokens; ++i) {
    const Row& row = rows[std::min<size_t>(i, rows.size() - 1)];  // unused rows repeat the last
    bound.set_token(i, (*row.text->ids)[row.position], row.position);
  }
  if (bound.mask) {
    cache_.set_slots(step.slots);
    write_mask(step, rows);
  }
  for (const BoundMethod& call : bound.calls) call.run(rows.size());
  ++steps_run_;
  for (size_t i = 0; i < rows.size(); ++i) {
    add(*rows[i].text, rows[i].position, normed_output(step, i));
    rows[i].text->done = rows[i].position + 1;
  }
}

// A row sees the shared start, its text's own slots, and its text's rows up to itself.
void Pooler::write_mask(const Step& step, const std::vector<Row>& rows) const {
  const BoundStep& bound = workspace_.steps.at(&step);
  const size_t bytes = bound.mask_bytes, row_bytes = (step.slots + step.tokens) * bytes;
  for (int row = 0; row < step.tokens; ++row) {
    const bool starts =
        row < int(rows.size()) && (row == 0 || rows[row].text != rows[row - 1].text);
    write_mask_row(bound.mask, bytes, step, shared_, manifest_.mask, row, starts ? -1 : row - 1);
    if (!starts) continue;
    const Reading& text = *rows[row].text;
    fill(bound.mask + row * row_bytes + text.first_slot * bytes, text.done - shared_, bytes,
         manifest_.mask.visible);
  }
}

std::string Pooler::packed_slot(const Step& step, int row) const {
  std::string slot;
  for (const CacheEntry& entry : manifest_.cache) {
    const size_t bytes = entry.inner * entry.bytes;
    const char* update = workspace_.buffer(entry.update) + row * bytes;
    for (size_t i = 0; i < entry.outer; ++i) slot.append(update + i * step.tokens * bytes, bytes);
  }
  return slot;
}

void Pooler::add(Reading& text, int position, const State& normed) const {
  float weight = position < skipped_ ? 0 : 1;
  if (readout_.pooling == Readout::kWeightedMean) weight *= position + 1;
  if (readout_.pooling == Readout::kLast) weight = position + 1 == int(text.ids->size());
  if (weight == 0) return;
  text.sum.resize(normed.size());
  for (size_t i = 0; i < normed.size(); ++i) text.sum[i] += weight * normed[i];
  text.weight += weight;
}

// The final norm without its gain, which is in the readout's matrix.
State Pooler::normed_output(const Step& step, int row) const {
  const char* values = workspace_.steps.at(&step).output + row * workspace_.hidden_bytes;
  State state(readout_.hidden);
  for (size_t i = 0; i < state.size(); ++i) {
    state[i] = load<uint16_t>(values + 2 * i) - readout_.zero_point;
  }
  const double squares = std::inner_product(state.begin(), state.end(), state.begin(), 0.0);
  const float factor = 1 / std::sqrt(squares / state.size() + readout_.epsilon);
  for (float& value : state) value *= factor;
  return state;
}

}  // namespace qnn_llama
