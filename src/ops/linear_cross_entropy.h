// A classifier's output layer and its cross-entropy as one op, so that a device need never hold all the logits.
//
//   LinearCrossEntropy           (x [R, K], labels i64[R], [bias [C]], weights...) -> losses [R], best i64[R]
//   LinearCrossEntropyBackward   (the same..., dy [R]) -> dx, losses, [dbias], [dW]
//
// The weights are W [C, K] in x's type, or the stored operands of a quantized matrix (quantized.h), which has no dW.
// The bias may be of any float type. Losses and dy are statistics: f64 for f64, and otherwise f32.
//
//   z      = scale * (x W^T + bias)
//   logits = cap * tanh(z / cap), or z without a cap
//   loss   = log(sum(exp(logits))) - (1 - smoothing) * logits[label] - smoothing * mean(logits)
//   best   = the first largest logit's class
//
// A row whose label is ignored needs no product: its loss, best and dx are 0. Any other label outside [0, C) is an
// error. The backward op takes nothing from the forward one and gives the losses too, so a training step runs it alone.
#pragma once

#include "ops/quantized.h"

namespace cotan {

struct LinearCrossEntropyAttributes {
  int64_t ignore_index;
  double smoothing = 0, scale = 1;
  double cap = 0;  ///< 0 for none.
  bool has_bias = false;
  std::optional<QuantizedAttributes> quantized;  ///< x is never rounded.

  static constexpr size_t kBiasOperand = 2, kLossesResult = 1, kBiasResult = 2;
  size_t weights_operand() const { return 2 + has_bias; }
  size_t weights_result() const { return 2 + has_bias; }
};
std::string describe(const LinearCrossEntropyAttributes& loss);

/// The quantized matrix that either op reads. It must have one.
QuantizedMatrix stored_matrix(const Application& op);

}  // namespace cotan
