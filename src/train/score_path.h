// Taking new scores the way that a model took its old ones from its last layer to its output: to the last real token,
// through a masked mean, a global max or an upsampling.
#pragma once

#include <map>

#include "cotan/graph.h"

namespace cotan {

/// Scores, and where their classes lie.
struct PlacedScores {
  Value value;
  int64_t class_axis = 0;
};

/// What a model does to the positions of a layer's results. What it does to their values or to single classes, as with
/// a bias, a clip or an activation, is no part of it.
class ScorePath {
 public:
  /// `carries` tells for each node whether it holds the data. Nothing if the path mixes classes with positions.
  static std::optional<ScorePath> trace(const PlacedScores& layer, const Value& end, const std::vector<bool>& carries);

  /// How many of the layer's classes reach the end.
  int64_t classes() const;
  /// Whether positions are picked, reduced or resampled, and not only moved.
  bool chooses() const { return averages_ || chooses_otherwise_; }
  /// Whether that is a mean which no input has a say in.
  bool only_averages() const { return averages_ && !chooses_otherwise_ && !weighs_positions_; }
  /// Whether it reads positions from a list that was made for these sizes.
  bool resamples() const { return has_list_ && end_.rank() == layer_.value.rank(); }

  /// For scores [positions..., classes], with the positions in the layer's order and any number of classes.
  PlacedScores follow(const Value& scores) const;

 private:
  struct Step {
    enum Kind {
      Repeated,
      Skipped,
      Summary,  ///< Of all classes, as a softmax's denominator is. The new scores have no use for it.
    };
    Kind kind = Repeated;
    std::optional<int64_t> class_axis;  ///< Nothing if there is one class.
    uint32_t source = 0;                ///< The first operand that holds scores.
  };

  bool holds_scores(ValueId id) const;
  std::optional<Step> step_for(const Value& value, const std::vector<bool>& depends);
  std::optional<Step> arithmetic_step(const Value& value, Step step, const std::vector<bool>& depends);
  Value repeat(const Value& value, const Step& step, const std::map<uint32_t, Value>& repeated) const;
  std::optional<int64_t> class_axis_at_end() const;

  PlacedScores layer_;
  Value end_;
  std::map<uint32_t, Step> steps_;  ///< By node.
  bool averages_ = false, chooses_otherwise_ = false, weighs_positions_ = false, has_list_ = false;
};

}  // namespace cotan
