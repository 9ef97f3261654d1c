// The search for scales. Given each weight's level, least squares finds the best line; given the line, the nearest
// levels are the best. Taking turns at the two soon sticks, so the search starts from many lines and keeps the best.
#include "ops/scale_search.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace cotan {
namespace {

using Floats = float __attribute__((vector_size(16)));  // as wide as every CPU has
constexpr size_t kLanes = sizeof(Floats) / sizeof(float);

// How far the outermost weight starts past the outermost level, in gaps between levels. To clip it a little gives the
// others finer steps, and the variety alone finds lines on which the weights happen to lie well.
constexpr float kScaleOvershoots[] = {0, 0.25, -0.25, 0.5, -0.5, 0.75, -0.75, 1, -1};
constexpr float kLineOvershoots[] = {0, 0.3, -0.3, 0.6};  // at each end, so 16 starts
constexpr int kFinishingTurns = 2;                        // further ones gain under 0.1%

template <class T>
T nearest_level(const Levels& levels, T x) {
  const T lowest = T{} + levels.lowest, highest = T{} + levels.highest;
  if (levels.table.empty()) {
    constexpr float kRounder = 0x1.8p23;  // a sum with it has no bits left for a fraction
    const T above = x > lowest ? x : lowest;
    return ((above < highest ? above : highest) + kRounder) - kRounder;
  }
  T level = lowest;
  for (size_t i = 1; i < levels.table.size(); ++i)
    level = x + x > levels.table[i - 1] + levels.table[i] ? T{} + levels.table[i] : level;
  return level;
}

bool is_flat(Line line) { return std::abs(line.scale) < std::numeric_limits<float>::min(); }

/// Over a group, of each weight's level and of its miss: what is left of it, in units of the scale. Sums of the weights
/// themselves would give the error as the small difference of two large numbers.
template <class T>
struct Sums {
  T level{}, miss{}, level_level{}, level_miss{}, miss_miss{};

  void add(const Levels& levels, T scaled) {
    const T nearest = nearest_level(levels, scaled), left = scaled - nearest;
    level += nearest, miss += left;
    level_level += nearest * nearest, level_miss += nearest * left, miss_miss += left * left;
  }
};

/// For a line that is not flat.
Sums<float> measure(WeightGroup weights, const Levels& levels, Line line) {
  const float inverse = 1 / line.scale;
  Sums<Floats> lanes;
  size_t at = 0;
  for (Floats some; at + kLanes <= weights.size(); at += kLanes) {
    std::memcpy(&some, &weights[at], sizeof some);
    lanes.add(levels, (some - line.minimum) * inverse);
  }
  const auto total = [](Floats sums) { return (sums[0] + sums[1]) + (sums[2] + sums[3]); };
  Sums<float> sums{total(lanes.level), total(lanes.miss), total(lanes.level_level), total(lanes.level_miss),
                   total(lanes.miss_miss)};
  for (; at < weights.size(); ++at) sums.add(levels, (weights[at] - line.minimum) * inverse);
  return sums;
}

struct Fit {
  Line line;
  double error = std::numeric_limits<double>::infinity();
};

/// One turn: the levels nearest to `line`, and then the line nearest to those. Its minimum moves only if it can stay at
/// or below `highest_minimum`.
Fit take_turn(WeightGroup weights, const Levels& levels, Line line, float highest_minimum) {
  if (is_flat(line)) return {line, squared_error(weights, levels, line)};
  const Sums<float> sums = measure(weights, levels, line);
  const auto moved = [&](double slope, double shift) {
    const double left = std::max(0.0, sums.miss_miss - slope * sums.level_miss - shift * sums.miss);
    return Fit{{static_cast<float>(line.scale * (1 + slope)), static_cast<float>(line.minimum + line.scale * shift)},
               left * line.scale * line.scale};
  };
  const double count = weights.size(), level = sums.level, spread = count * sums.level_level - level * level;
  if (line.minimum <= highest_minimum && spread > 0) {
    const double slope = (count * sums.level_miss - level * sums.miss) / spread;
    const Fit fit = moved(slope, (sums.miss - slope * level) / count);
    if (fit.line.minimum <= highest_minimum) return fit;
  }
  return moved(sums.level_level > 0 ? sums.level_miss / sums.level_level : 0, 0);
}

/// Keeps the best of the lines that it is given, each after one turn.
class Search {
 public:
  static constexpr float kFixedMinimum = -std::numeric_limits<float>::infinity();

  Search(WeightGroup weights, const Levels& levels, float highest_minimum)
      : weights_(weights), levels_(levels), highest_minimum_(highest_minimum) {}

  void start_from(Line line) {
    const Fit fit = take_turn(weights_, levels_, line, highest_minimum_);
    if (fit.error < best_.error) best_ = fit;
  }
  Line finish() {
    for (int turn = 0; turn < kFinishingTurns; ++turn) start_from(best_.line);
    return best_.line;
  }

 private:
  WeightGroup weights_;
  const Levels& levels_;
  float highest_minimum_;
  Fit best_;
};

}  // namespace

Levels Levels::of(std::span<const float> codebook) {
  std::vector<float> table(codebook.begin(), codebook.end());
  std::ranges::sort(table);
  return {table.front(), table.back(), std::move(table)};
}

void nearest_levels(WeightGroup weights, const Levels& levels, Line line, float* nearest) {
  const float inverse = is_flat(line) ? 0 : 1 / line.scale;
  for (const float weight : weights) *nearest++ = nearest_level(levels, (weight - line.minimum) * inverse);
}

double squared_error(WeightGroup weights, const Levels& levels, Line line) {
  if (!is_flat(line)) return double{measure(weights, levels, line).miss_miss} * line.scale * line.scale;
  double error = 0;
  for (const double weight : weights) error += (weight - line.minimum) * (weight - line.minimum);
  return error;
}

Line search_scale(WeightGroup weights, const Levels& levels) {
  const auto [least, most] = std::ranges::minmax(weights);
  const float outermost = -least > most ? least : most;
  const std::vector<float>& table = levels.table;
  const float gap = table.empty() ? 1 : table[1] - table[0];

  Search search(weights, levels, Search::kFixedMinimum);
  const auto start_at = [&](float end) {
    if (end == 0) return;
    for (const float overshoot : kScaleOvershoots)
      if (const float reach = std::abs(end) + overshoot * gap; reach > 0)
        search.start_from({outermost / std::copysign(reach, end)});
  };
  // Levels that are their own mirror image need no negative scale.
  if (levels.lowest == -levels.highest) {
    start_at(std::copysign(levels.highest, outermost));
  } else {
    start_at(levels.lowest);
    start_at(levels.highest);
  }
  return search.finish();
}

float improve_scale(WeightGroup weights, const Levels& levels, float scale) {
  Search search(weights, levels, Search::kFixedMinimum);
  search.start_from({scale});
  return search.finish().scale;
}

Line search_line(WeightGroup weights, const Levels& levels, Reach reach) {
  auto [least, most] = std::ranges::minmax(weights);
  if (reach != Reach::Weights) least = std::min(least, 0.F);
  if (reach == Reach::Zero) most = std::max(most, 0.F);
  const float highest_minimum = reach == Reach::DownToZero ? 0 : std::numeric_limits<float>::infinity();

  Search search(weights, levels, highest_minimum);
  for (const float below : kLineOvershoots) {
    for (const float above : kLineOvershoots) {
      const float steps = levels.highest - levels.lowest + below + above, scale = most / steps - least / steps;
      search.start_from({scale, std::min(least + (below - levels.lowest) * scale, highest_minimum)});
    }
  }
  return search.finish();
}

}  // namespace cotan
