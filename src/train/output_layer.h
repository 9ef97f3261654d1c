// Reading the end of a model: the activation that it finishes with, and the linear layer before that.
#pragma once

#include "transforms/axes.h"

namespace cotan {

/// The note on a new head's parameters. Their names would not do, since those outlive saving.
inline constexpr const char* kNewHeadNote = "new head";

/// Whether it is a matmul of floats, whose second operand may be in quantized blocks.
inline bool is_matrix_product(const Node& node) {
  return node.kind == OpKind::MatMul || node.kind == OpKind::QuantizedMatMul ||
         node.kind == OpKind::QuantizedMatMulBackward;
}

/// Where an axis lies after a reshape, if it is still one whole axis.
std::optional<int64_t> axis_after_reshape(const Shape& from, int64_t axis, const Shape& to);

/// For each node, whether a gradient reaches it from `value`.
std::vector<bool> nodes_with_gradient(const Value& value);

/// The first of the outputs through which a gradient reaches a parameter, or else the first float, or else 0. This
/// passes over a predicted label, also one that is stored as a float.
size_t first_trainable_output(const Values& outputs);

enum class FinalActivation { None, Softmax, LogSoftmax, Sigmoid };
struct Logits {
  Value value;  ///< In the output's shape.
  FinalActivation activation = FinalActivation::None;
  std::optional<int64_t> class_axis;  ///< The axis of `value` that a softmax ran along.
};
/// What `output` was before a softmax or sigmoid that only views follow, or else `output` itself.
Logits logits_of(const Value& output);

/// The matmul that gives `output`, apart from views, a bias, a scale and a final activation. Null if there is none.
Value final_matmul(const Value& output);

}  // namespace cotan
