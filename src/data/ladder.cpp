// Chooses rungs by dynamic programming over the lengths that occur.
#include "data/ladder.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

namespace cotan::data {
namespace {

constexpr int64_t kAlignment = 4;
// On a CPU, compiling a small model's step takes as long as training it on so many tokens.
constexpr int64_t kTokensPerCompile = 128;
// On a GPU it costs far more, so a rung must also save this share of an epoch. That leaves under ten.
constexpr int64_t kLeastSavingPercent = 2;

/// Rounds up to one of so many steps between two powers of two.
int64_t round_up(int64_t length, int64_t steps) {
  const int64_t step = std::max(kAlignment, static_cast<int64_t>(std::bit_floor<uint64_t>(length)) / steps);
  return (length + step - 1) / step * step;
}

}  // namespace

Ladder::Ladder(const std::vector<Demand>& demands, int64_t limit) : limit_(limit) {
  constexpr int64_t kFineSteps = 32;  // which waste 3% at most, and leave a few hundred candidates
  constexpr int64_t kRow = 128;       // parts of a row, so that all sums are exact, and the same on every platform
  std::map<int64_t, int64_t> rows_by_length;
  for (const auto [length, rows] : demands)
    rows_by_length[std::min(round_up(length, kFineSteps), limit)] += std::llround(rows * kRow);

  // Candidate 0 stands for no rung. `cost[top]` is the least for the rows up to `top`, if that is a rung.
  std::vector<int64_t> lengths{0}, rows_up_to{0};
  int64_t tokens = 0;
  for (const auto& [length, rows] : rows_by_length) {
    lengths.push_back(length);
    rows_up_to.push_back(rows_up_to.back() + rows);
    tokens += length * rows;
  }
  const int64_t rung_cost = std::max(kTokensPerCompile * kRow, tokens * kLeastSavingPercent / 100);
  std::vector<int64_t> cost(lengths.size(), INT64_MAX);
  std::vector<size_t> rung_below(lengths.size());
  cost[0] = 0;
  for (size_t top = 1; top < lengths.size(); ++top) {
    for (size_t below = 0; below < top; ++below) {
      const int64_t total = cost[below] + rung_cost + (rows_up_to[top] - rows_up_to[below]) * lengths[top];
      if (total >= cost[top]) continue;
      cost[top] = total;
      rung_below[top] = below;
    }
  }
  for (size_t top = lengths.size() - 1; top > 0; top = rung_below[top]) rungs_.insert(rungs_.begin(), lengths[top]);
}

Ladder Ladder::with_one_rung(int64_t length) {
  Ladder ladder(length);
  ladder.rungs_ = {length};
  return ladder;
}

int64_t Ladder::rung_for(int64_t length) const {
  const auto found = std::ranges::lower_bound(rungs_, length);
  return found != rungs_.end() ? *found : std::max(length, std::min(round_up(length, 2), limit_));
}

}  // namespace cotan::data
