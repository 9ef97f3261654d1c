// The operands, results and attributes of every op, as passes and backends see them.
//
// Nodes are stricter than the public builders. Operands of elementwise ops have one shape, since broadcasting is a node
// of its own. Axes are never negative. Where nothing is said, the result's shape is the attribute.
//
//   Fill                 FillAttributes
//   Iota                 AxisAttributes
//   Cast, Reshape        (x)
//   Broadcast            (x) of the result's rank, with 1 on the axes that grow
//   Select               (condition, if_true, if_false)
//   Rem                  (a, b), with the sign of a
//   ArgMax, ArgMin       (x) -> i64 with 1 on the axis; AxisAttributes
//   CumSum, Concat       AxisAttributes
//   MatMul               ([..., M, K], [..., K, N]) with equal leading axes
//   StopGradient         (x)
//   Barrier              (x, others...) -> x, but not before the others, and never merged with x
//   Relu                 (x)
//   ReluBackward         (x or y, dy)
//   Softmax              (x), along the last axis
//   SoftmaxBackward      (y, dy)
//   RandomBits           (key u32[2]) -> u32: mix(mix(position + key[0]) ^ key[1]), with `mix` as in random.cpp
//
// Statistics are f64 for f64 data, and otherwise f32.
#pragma once

#include "cotan/nn.h"
#include "ir/node.h"

namespace cotan {

/// `ReduceSum` and its kin, which keep the reduced axes with size 1, and `Reverse`. Sorted, and never empty.
struct AxesAttributes {
  Ints axes;
};

/// Axis i of the result is axis `order[i]` of the operand.
struct TransposeAttributes {
  Ints order;
};

/// For each axis. Steps are positive.
struct SliceAttributes {
  Ints start, step;
};

/// For each axis, and never negative. `interior` goes between neighbours.
struct PadAttributes {
  Ints before, after, interior;
  Scalar value;
};

/// `ArgSort` (x) -> i64.
struct SortAttributes {
  int64_t axis;
  bool descending;
};

/// `Gather` (x, indices) gives the shape of x with the indices' size on `axis`.
/// `Scatter` (x, indices, updates) takes updates of that shape, and combines them in order.
/// Indices are i32 or i64, of x's rank, and on each other axis either of x's size or of size 1.
struct IndexAttributes {
  int64_t axis;
  bool wraps = true;                        ///< Whether negative indices count from the end, or are errors.
  ScatterMode mode = ScatterMode::Replace;  ///< For `Scatter`.
};

/// A window that slides over the spatial axes of [N, C, ...], or of [N, ..., C] with `channels_last`.
/// Each list has an entry for each spatial axis. A convolution's padding may be negative.
///
///   Conv                 (x, w) -> y. Weights are [C_out, C_in / groups, window...] in either layout.
///   ConvBackwardInput    (dy, w) -> dx
///   ConvBackwardWeight   (x, dy) -> dw
///   WindowSum            (x)
///   WindowArgMax         (x) -> i32 position in the flattened spatial axes: the first NaN, or else the first maximum
///   MaxPool              (x) -> y, positions
///   MaxPoolBackward      (positions, dy) -> dx
struct WindowAttributes {
  Ints window, stride, dilation, before, after;
  int64_t groups = 1;
  bool channels_last = false;

  int spatial_rank() const { return static_cast<int>(window.size()); }
  int channel_axis() const { return channels_last ? spatial_rank() + 1 : 1; }
  int first_spatial_axis() const { return channels_last ? 1 : 2; }
};

/// `Activation` (x) and `ActivationBackward` (x, dy). Only the backward op has kinds that are ops of their own.
struct ActivationAttributes {
  Activation kind;
  double alpha = 0, beta = 0;
};

///   SoftmaxCrossEntropy           (logits [R, C], labels i64[R]) -> loss, shift, log_sum, each [R]
///   SoftmaxCrossEntropyBackward   (logits, labels, shift, log_sum, dy) -> dlogits
/// The probabilities are exp((logits - shift) - log_sum): two terms, so that a huge shift cannot swallow the other.
struct CrossEntropyAttributes {
  int64_t ignore_index;
};

///   LayerNorm, RmsNorm     (x, [gamma, [beta]]) over the last axis, D; gamma and beta are [D]
///   their backward ops     (x, dy, [gamma]) -> dx, dgamma, dbeta
///   GroupNorm              (x [N, C, ...], gamma [C], beta [C])
///   GroupNormBackward      (x, dy, gamma) -> dx, dgamma, dbeta
///   BatchNorm              (x, gamma, beta) -> y, mean, variance; x is [N, C, ...], or [..., C] with `channels_last`
///   BatchNormBackward      (x, dy, gamma, mean, variance) -> dx, dgamma, dbeta
///   AdaLayerNorm           (x, scale, shift), which have x's rank and broadcast to it
///   AdaLayerNormBackward   (x, dy, scale, shift) -> dx, dscale, dshift
/// The parameters may be of another float type than x, and their gradients have that type.
struct NormAttributes {
  double eps;
  int64_t groups = 1;
  bool channels_last = false;
  AdaNormKind ada_kind = AdaNormKind::LayerNorm;
};

///   Attention           (q, k, v, [mask], [bias], [key]) -> y, shift, log_sum
///   AttentionBackward   (q, k, v, [mask], [bias], [key], y, shift, log_sum, dy) -> dq, dk, dv, [dbias]
/// q, k, v and y are [B, S, H, D]. Mask and bias have rank 4 and broadcast to [B, H, queries, keys]; the bias may be of
/// any float type. Shift and log_sum are [B, H, queries], as for cross-entropy, and 0 in a fully masked row.
struct AttentionAttributes {
  double scale;
  /// Query i sees the keys from i + offset - left to i + offset + right. Causal is right = 0.
  int64_t offset = 0;
  std::optional<int64_t> left, right;
  bool has_mask = false, has_bias = false;
  /// Above 0 there is a key, and a probability is kept where its `RandomBits` reach `dropout_threshold`.
  double dropout = 0;

  size_t mask_operand() const { return 3; }
  size_t bias_operand() const { return 3 + has_mask; }
  size_t key_operand() const { return 3 + has_mask + has_bias; }
  size_t forward_operand_count() const { return key_operand() + (dropout > 0); }
};
uint32_t dropout_threshold(double rate);

/// `Rotary` (x, cos, sin), all of one rank.
struct RotaryAttributes {
  bool interleaved;
};

/// `CustomGradient` (result, operands...) -> result.
struct CustomGradientAttributes {
  /// From the inputs (result, operands..., dy) to a gradient for each operand.
  std::shared_ptr<const Graph> rule;
};

std::string describe(const AxesAttributes& over);
std::string describe(const TransposeAttributes& transpose);
std::string describe(const SliceAttributes& slice);
std::string describe(const PadAttributes& pad);
std::string describe(const SortAttributes& sort);
std::string describe(const IndexAttributes& index);
std::string describe(const WindowAttributes& window);
std::string describe(const ActivationAttributes& activation);
std::string describe(const CrossEntropyAttributes& loss);
std::string describe(const NormAttributes& norm);
std::string describe(const AttentionAttributes& attention);
std::string describe(const RotaryAttributes& rotary);
std::string describe(const CustomGradientAttributes& custom);

}  // namespace cotan
