// Examples take seats by length, once. Each epoch then shuffles them within circles of seats, which keeps the number
// of batches and their few shapes. With twelve examples by falling length, in batches of four:
//
//   padded    [a b c d]  [e f g h]  [i j k l]    a circle is several batches of about one length
//   packed    [a d g j]  [b e h k]  [c f i l]    a circle is one place of every batch, so all have about as many tokens
#include "data/batch_plan.h"

#include <numeric>
#include <queue>
#include <set>
#include <unordered_map>

#include "ir/seeds.h"

namespace cotan::data {
namespace {

// In a row of so many tokens, a small decoder spends as long on attention as on its weights. Not every device skips
// the scores between packed texts.
constexpr int64_t kAttentionParity = 4096;
// In a circle of fewer batches, the same examples would meet in every epoch.
constexpr int64_t kSmallestCircle = 4;
// Enough to have met all but the rarest lengths.
constexpr int64_t kTrialBatches = 128;

/// 0 for other examples.
size_t texts_in_pair(const Corpus& corpus) { return corpus.text_keys.size() / corpus.facts.size(); }

Ints by_falling_length(const Ints& lengths) {
  Ints order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int64_t a, int64_t b) { return lengths[a] > lengths[b]; });
  return order;
}

Ints picked(const Ints& values, const Ints& indices) {
  Ints result;
  for (const int64_t index : indices) result.push_back(values[index]);
  return result;
}

int64_t packed_length(const Ints& lengths, int64_t rows) {
  Ints filled(rows);
  const Ints row_of = pack(lengths, rows);
  for (size_t text = 0; text < lengths.size(); ++text) filled[row_of[text]] += lengths[text];
  return std::ranges::max(filled);
}

/// Few rows waste attention, and many waste padding.
int64_t cheapest_row_count(const std::vector<Ints>& trials, int64_t most) {
  int64_t best = most, least_cost = INT64_MAX;
  for (int64_t rows = most; rows > 0; rows = rows * 3 / 4) {
    int64_t cost = 0;
    for (const Ints& lengths : trials) {
      const int64_t length = packed_length(lengths, rows);
      cost += rows * (length + length * length / kAttentionParity);
    }
    if (cost >= least_cost) continue;
    best = rows;
    least_cost = cost;
  }
  return best;
}

/// An order of the batches in which each run is spread evenly, since length may go with the label.
Ints interleaved(const Ints& runs, uint64_t seed) {
  constexpr int64_t kResolution = 1 << 30;
  std::vector<std::pair<int64_t, int64_t>> times;
  for (const int64_t run : runs) {
    for (const int64_t turn : shuffled(run, derive_seed(seed, "turns")))
      times.emplace_back((turn * kResolution + draw_below(kResolution, seed)) / run, std::ssize(times));
  }
  std::ranges::sort(times);
  Ints order;
  for (const auto& [time, batch] : times) order.push_back(batch);
  return order;
}

}  // namespace

Layout plain_layout(const Corpus& corpus, int64_t examples) {
  const std::optional<int64_t> fixed = corpus.inputs.fixed_length();
  return {examples, fixed ? Ladder::with_one_rung(*fixed) : Ladder(corpus.longest_row)};
}

// Each text, from the longest, joins the emptiest row.
Ints pack(const Ints& lengths, int64_t rows) {
  Ints row_of(lengths.size());
  std::iota(row_of.begin(), row_of.end(), 0);
  if (std::ssize(lengths) <= rows) return row_of;
  using Row = std::pair<int64_t, int64_t>;  // its tokens, and its number
  std::priority_queue<Row, std::vector<Row>, std::greater<>> emptiest;
  for (int64_t row = 0; row < rows; ++row) emptiest.emplace(0, row);
  for (const int64_t text : by_falling_length(lengths)) {
    const auto [filled, row] = emptiest.top();
    emptiest.pop();
    emptiest.emplace(filled + lengths[text], row);
    row_of[text] = row;
  }
  return row_of;
}

BatchPlan::BatchPlan(const Corpus& corpus, const Ints& members, int64_t size) : layout_(plain_layout(corpus, 0)) {
  if (members.empty()) return;
  size = std::min<int64_t>(size, std::ssize(members));
  Ints lengths;
  for (const int64_t member : members) lengths.push_back(corpus.facts[member].length);
  if (corpus.is_packed()) {
    seat_for_packing(by_falling_length(lengths), size);
    lay_out_packed(lengths);
  } else {
    find_repeated_texts(corpus, members);
    seat_for_padding(by_falling_length(lengths), size);
    if (texts_in_pair(corpus) > 0) even_out_last_batch();
    lay_out_padded(corpus, lengths);
  }
}

void BatchPlan::find_repeated_texts(const Corpus& corpus, const Ints& members) {
  const size_t group = texts_in_pair(corpus);
  const auto texts_of = [&](int64_t member) { return std::span(corpus.text_keys).subspan(member * group, group); };
  std::unordered_map<uint64_t, int64_t> occurrences;
  for (const int64_t member : members)
    for (const uint64_t text : texts_of(member)) ++occurrences[text];
  for (int64_t example = 0; example < std::ssize(members); ++example) {
    for (const uint64_t text : texts_of(members[example]))
      if (occurrences[text] > 1) repeated_texts_[example].push_back(text);
  }
}

// Each joins the first batch that has room, and none of its texts.
void BatchPlan::seat_for_padding(const Ints& longest_first, int64_t size) {
  std::set<int64_t> open;
  const auto first_open = [&](int64_t from, std::span<const uint64_t> texts) {
    const auto suits = [&](int64_t batch) { return !has_any(batches_[batch], texts, std::nullopt); };
    const auto found = std::find_if(open.lower_bound(from), open.end(), suits);
    return found == open.end() ? count() : *found;
  };
  std::unordered_map<uint64_t, int64_t> first_without;  // so that a text in every batch is not looked for in each again
  for (const int64_t example : longest_first) {
    int64_t earliest = 0;
    for (const uint64_t& text : repeated_texts_of(example)) {
      first_without[text] = first_open(first_without[text], {&text, 1});
      earliest = std::max(earliest, first_without[text]);
    }
    const int64_t batch = first_open(earliest, repeated_texts_of(example));
    if (batch == count()) {
      open.insert(batch);
      batches_.emplace_back();
    }
    batches_[batch].push_back(example);
    if (std::ssize(batches_[batch]) == size) open.erase(batch);
  }
}

// A pair's wrong answers are the others of its batch, so alone it would teach nothing, and always count as right.
void BatchPlan::even_out_last_batch() {
  if (count() < 2) return;
  Ints &last = batches_.back(), &fuller = batches_[count() - 2];
  for (size_t place = fuller.size(); place-- > 0 && last.size() + 1 < fuller.size();) {
    if (has_any(last, repeated_texts_of(fuller[place]), std::nullopt)) continue;
    last.insert(last.begin(), fuller[place]);
    fuller.erase(fuller.begin() + static_cast<int64_t>(place));
  }
}

void BatchPlan::seat_for_packing(const Ints& longest_first, int64_t size) {
  batches_.resize((std::ssize(longest_first) + size - 1) / size);
  runs_ = {count()};
  for (int64_t rank = 0; rank < std::ssize(longest_first); ++rank) {
    const Seat seat{.batch = rank % count(), .place = rank / count()};
    if (seat.batch == 0) circles_.emplace_back();
    circles_.back().push_back(seat);
    batches_[seat.batch].push_back(longest_first[rank]);
  }
  batches_ = reseated(0);  // or the first would have the longest of every circle
}

// Shuffling spreads a circle's longest texts over its batches. So where several are far longer than the next batch's,
// they stay among themselves. A lone one lengthens only one batch, wherever it sits.
void BatchPlan::form_circles(const Ints& rungs, const Ints& lengths) {
  const int64_t most_padding = std::reduce(rungs.begin(), rungs.end()) / count() / 2;  // half of the mean length
  const auto would_lengthen = [&](int64_t batch) {
    const Ints& first = batches_[batch - runs_.back()];
    return lengths[first[std::min<int64_t>(runs_.back(), std::ssize(first) - 1)]] - rungs[batch] > most_padding;
  };
  for (int64_t batch = 0; batch < count(); ++batch) {
    const bool may_part = batch > 0 && std::min(runs_.back(), count() - batch) >= kSmallestCircle;
    if (batch == 0 || would_lengthen(batch) || (may_part && rungs[batch] != rungs[batch - 1])) {
      circles_.emplace_back();
      runs_.push_back(0);
    }
    ++runs_.back();
    for (int64_t place = 0; place < std::ssize(batches_[batch]); ++place) circles_.back().push_back({batch, place});
  }
}

std::vector<Ints> BatchPlan::try_batches(const Ints& lengths) const {
  std::vector<Ints> trials;
  for (uint64_t seed = 1; std::ssize(trials) < kTrialBatches; ++seed) {
    for (const Ints& batch : epoch(seed))
      if (std::ssize(trials) < kTrialBatches) trials.push_back(picked(lengths, batch));
  }
  return trials;
}

// A ladder for the batches as they are seated gives the circles. The final one suits shuffled batches as well.
void BatchPlan::lay_out_padded(const Corpus& corpus, const Ints& lengths) {
  const bool has_tokens = corpus.inputs.kind == ModelInputs::Kind::Tokens;
  if (has_tokens && (corpus.teaches(Objective::Classes) || corpus.teaches(Objective::NextToken)))
    layout_.rows = std::ssize(batches_[0]);
  if (!has_tokens || corpus.inputs.fixed_length()) return form_circles(Ints(count()), Ints(lengths.size()));

  const double group = std::max<double>(texts_in_pair(corpus), 1);
  std::vector<Ladder::Demand> demands;
  for (const Ints& batch : batches_) demands.push_back({lengths[batch[0]], std::ssize(batch) * group});
  const Ladder seated(demands, corpus.longest_row);
  Ints rungs;
  for (const Ladder::Demand& demand : demands) rungs.push_back(seated.rung_for(demand.length));
  form_circles(rungs, lengths);
  for (const Ints& trial : try_batches(lengths))
    demands.push_back({std::ranges::max(trial), std::ssize(trial) * group * count() / kTrialBatches});
  layout_.ladder = Ladder(demands, corpus.longest_row);
}

void BatchPlan::lay_out_packed(const Ints& lengths) {
  const std::vector<Ints> trials = try_batches(lengths);
  layout_.rows = cheapest_row_count(trials, std::ssize(lengths) / count());
  const double rows = static_cast<double>(layout_.rows * count()) / kTrialBatches;
  std::vector<Ladder::Demand> demands;
  for (const Ints& trial : trials) demands.push_back({packed_length(trial, layout_.rows), rows});
  layout_.ladder = Ladder(demands, INT64_MAX);
}

std::span<const uint64_t> BatchPlan::repeated_texts_of(int64_t example) const {
  const auto found = repeated_texts_.find(example);
  return found == repeated_texts_.end() ? std::span<const uint64_t>() : found->second;
}

bool BatchPlan::has_any(const Ints& batch, std::span<const uint64_t> texts, std::optional<int64_t> but_at) const {
  for (const uint64_t text : texts) {
    for (int64_t place = 0; place < std::ssize(batch); ++place)
      if (place != but_at && std::ranges::count(repeated_texts_of(batch[place]), text) > 0) return true;
  }
  return false;
}

std::vector<Ints> BatchPlan::reseated(uint64_t seed) const {
  std::vector<Ints> batches = batches_;
  for (const std::vector<Seat>& circle : circles_) {
    for (int64_t last = std::ssize(circle) - 1; last > 0; --last) {
      const Seat one = circle[last], other = circle[draw_below(last + 1, seed)];
      int64_t &first = batches[one.batch][one.place], &second = batches[other.batch][other.place];
      const bool would_clash = has_any(batches[one.batch], repeated_texts_of(second), one.place) ||
                               has_any(batches[other.batch], repeated_texts_of(first), other.place);
      if (!would_clash) std::swap(first, second);
    }
  }
  return batches;
}

std::vector<Ints> BatchPlan::epoch(std::optional<uint64_t> seed) const {
  if (!seed) return batches_;
  std::vector<Ints> batches = reseated(*seed), ordered;
  for (const int64_t batch : interleaved(runs_, derive_seed(*seed, "order")))
    ordered.push_back(std::move(batches[batch]));
  return ordered;
}

}  // namespace cotan::data
