// Finding the scale, and the minimum, under which a few levels stand for a group of weights with the least squared
// error.
#pragma once

#include <span>
#include <vector>

namespace cotan {

/// The numbers that a weight's code can stand for, before any scale.
struct Levels {
  float lowest, highest;
  std::vector<float> table;  ///< Rising. Without it, the levels are the integers from `lowest` to `highest`.

  /// From a codebook, in any order.
  static Levels of(std::span<const float> codebook);
};

/// weight = scale * level + minimum
struct Line {
  float scale = 0, minimum = 0;
};

using WeightGroup = std::span<const float>;

/// The level that comes nearest to each weight.
void nearest_levels(WeightGroup weights, const Levels& levels, Line line, float* nearest);
/// The sum of the squared errors that those leave.
double squared_error(WeightGroup weights, const Levels& levels, Line line);

/// The best line found that has no minimum. Its scale may be negative, where the levels reach further to one side.
Line search_scale(WeightGroup weights, const Levels& levels);
/// A scale near this one that is no worse, for a line without a minimum.
float improve_scale(WeightGroup weights, const Levels& levels, float scale);

/// What the line must reach, apart from the weights.
enum class Reach {
  Weights,
  DownToZero,  ///< Its minimum is not positive.
  Zero,        ///< From either side.
};
/// The best line found, for levels that are integers. Its scale is not negative.
Line search_line(WeightGroup weights, const Levels& levels, Reach reach);

}  // namespace cotan
