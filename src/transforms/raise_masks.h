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

struct Masking {
  AttentionOptions options;
  /// Where this is true, a query's result is `instead` and not the op's. It is null if that is never so.
  Value is_empty, instead;
};

/// What gives the same results and gradients as the terms, if anything does. `v` is [B, H, keys, D].
std::optional<Masking> masking_for(const ScoreTerms& terms, int64_t queries, const Value& v);

}  // namespace cotan
