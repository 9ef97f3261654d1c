// Reading the end of a model: the activation that it finishes with, and the linear layer before that.
#pragma once

#include "cotan/graph.h"

namespace cotan {

/// The note on a new head's parameters. Their names would not do, since those outlive saving.
inline constexpr const char* kNewHeadNote = "new head";

/// For each node, whether it depends on an input.
std::vector<bool> input_dependent_nodes(const Graph& graph);

enum class FinalActivation { None, Softmax, LogSoftmax, Sigmoid };
struct Logits {
  Value value;  ///< In the output's shape.
  FinalActivation activation = FinalActivation::None;
  std::optional<int64_t> class_axis;  ///< The axis of `value` that a softmax ran along.
};
/// What `output` was before a final softmax or sigmoid, or else `output` itself.
Logits logits_of(const Value& output);

/// The matmul that gives `output`, apart from views, a bias, a scale and a final activation. Null if there is none.
Value final_matmul(const Value& output);

}  // namespace cotan
