// Raising a classifier's output layer and its cross-entropy to the one op that never holds all the logits.
#pragma once

#include "cotan/graph.h"

namespace cotan {

/// For each label. Both are 0 where it is ignored.
struct FusedOutput {
  Value losses;
  Value best;  ///< The class with the largest logit.
};

/// For logits [..., classes] and i64 labels [...]. Nothing unless the classes are many, and the logits are those of a
/// float or block-quantized matrix, with at most a bias, a scale and a cap after it.
std::optional<FusedOutput> fuse_output_layer(const Value& logits, const Value& labels, int64_t ignore_index,
                                             double smoothing);

/// For a loss whose gradients have been appended: the same value from those ops' backward ops, which compute their
/// losses anyway. The forward ones are then dead.
Value from_backward_pass(const Value& loss);

}  // namespace cotan
