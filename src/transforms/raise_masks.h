// Turns what a spelled-out attention does to its scores into the options of the attention op.
#pragma once

#include "transforms/raise_matchers.h"

namespace cotan {

/// All have rank 4, and broadcast to [B, H, queries, keys].
struct ScoreTerms {
  Values biases;
  Values masks;  ///< Where one is false, the score is replaced by `fill`.
  double fill;
  /// Whether NaN probabilities are replaced by zeros, which is how exporters spell a row that has no visible key.
  bool is_guarded = false;
};

/// Options that give the same results and gradients, if there are any. It may change `q`, which is [B, H, queries, D].
std::optional<AttentionOptions> options_for(const ScoreTerms& terms, int64_t keys, Value& q);

}  // namespace cotan
