// What the built-in losses expect of their targets' values, which only the data can show.
#pragma once

#include "cotan/graph.h"

namespace cotan {

/// Ends a message about targets that a model's output does not fit.
inline constexpr const char* kForOtherOutputs = "; with_new_head (--new-head N) gives it N outputs of your own";

/// A loss leaves this among its graph's annotations.
struct TargetRule {
  enum Kind {
    Labels,        ///< Whole numbers below `classes`, or `ignore_index`.
    Distribution,  ///< Along an axis of `classes` places, `stride` elements apart, they add up to 1 or are all 0.
    Probability,   ///< From 0 to 1.
  };
  Kind kind;
  std::string target;
  std::string loss;
  int64_t classes = 0;
  int64_t stride = 1;
  int64_t ignore_index = 0;

  /// The input whose tokens the labels may repeat. If there is one, the loss reads the parameter `kShiftParam`.
  std::string tokens;
  int64_t length = 0;  ///< Of the sequences, whose positions are `stride` elements apart.
  bool shifts_by_default = false;
};
std::vector<TargetRule> target_rules(const Graph& graph);

/// How far from 1 the probabilities of a target may add up, as when they were stored in few digits.
inline constexpr double kDistributionTolerance = 0.02;

/// An i32 scalar: whether position i predicts the label at i + 1.
inline constexpr const char* kShiftParam = "training/shift_labels";

/// Holds the data that a Trainer is given to the rules, and learns from it whether the labels are to be shifted.
class TargetReview {
 public:
  enum Extent {
    Everything,
    Quick,  ///< Leaves out labels, which the step checks itself, and tensors that are large or on a device.
  };
  /// Throws for the first value that breaks a rule, naming its row. Gives a new value for `kShiftParam`, if it has one.
  std::optional<bool> review(const std::vector<TargetRule>& rules, const Feeds& data, Extent extent);

 private:
  std::optional<bool> review_shift(const TargetRule& rule, const Tensor& labels, const Tensor& tokens, Extent extent);

  std::optional<bool> shifts_;  ///< Nothing until there were enough labels to tell.
};

}  // namespace cotan
