// A classifier's output, in the forms that the losses need.
#pragma once

#include "cotan/losses.h"

namespace cotan {

/// Scores for one class out of several, in the output's shape.
struct ClassScores {
  /// Their softmax gives the model's probabilities.
  Value logits;
  /// They are the logarithms of probabilities that add up to 1 only nearly, and are to be scored as they are.
  bool is_log_probability = false;
  std::optional<int64_t> class_axis;  ///< If the options say it, or the output's values show it.
};
ClassScores class_scores(const Value& output, const CrossEntropyLossOptions& options, std::string_view loss);

/// The binary cross-entropy of each element against `truth`, and whether the model says yes there.
struct BinaryScores {
  Value losses, says_yes;
};
BinaryScores binary_scores(const Value& output, const Value& truth, std::optional<Scores> scores);

}  // namespace cotan
