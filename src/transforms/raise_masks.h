// Turns what a spelled-out attention does to its scores into the options of the attention op.
#pragma once

#include <map>
#include <tuple>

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

/// Reads constant masks, and remembers them, since all the layers of a model share one.
class CausalMasks {
 public:
  /// If `term` is a constant mask or bias by which query i sees just the keys up to i + offset, and the first query
  /// sees one, that offset.
  std::optional<int64_t> offset_of(const Value& term, int64_t queries, int64_t keys, bool must_be_infinite);

 private:
  /// By the table, whether it is negated, and the other arguments.
  std::map<std::tuple<ValueId, bool, int64_t, int64_t, bool>, std::optional<int64_t>> offsets_;
};

/// What gives the same results and gradients as the terms, if anything does. `v` is [B, H, keys, D].
std::optional<Masking> masking_for(const ScoreTerms& terms, int64_t queries, const Value& v, CausalMasks& masks);

}  // namespace cotan
