// The neural-network ops, with their named backward ops. A backward op takes the forward op's inputs and then `dy`.
// It is an ordinary op: it runs alone on every device, and can be differentiated again.
#pragma once

#include "cotan/ops.h"

namespace COTAN_PUBLIC cotan {

// Activations. None overflows on the way to a finite result.

// clang-format off
enum class Activation {
  Relu, Gelu, GeluTanh, Silu, Sigmoid, Tanh, Exp, Log, Sqrt, Rsqrt, Neg, Abs, Reciprocal, Sin, Cos, Tan, Atan, Erf,
  Round, Floor, Ceil, Sign, Softplus, Elu, LeakyRelu, HardSwish, HardSigmoid, Mish, Softsign, LogSigmoid, Clip,
};
// clang-format on

/// Defaults: alpha 1 for `Elu` and 0.01 for `LeakyRelu`; `HardSigmoid` is clip(alpha x + beta, 0, 1) with 1/6 and 0.5;
/// `Clip` is from alpha to beta, 0 to 6.
struct ActivationOptions {
  std::optional<double> alpha;
  std::optional<double> beta;
};
Value activation(Activation kind, const Value& x, const ActivationOptions& options = {});
Value activation_backward(Activation kind, const Value& x, const Value& dy, const ActivationOptions& options = {});

Value relu(const Value& x);  ///< NaN is passed on, and the derivative at 0 is 0.
Value relu_backward(const Value& x, const Value& dy);
Value gelu(const Value& x);
Value gelu_tanh(const Value& x);
Value silu(const Value& x);
Value softplus(const Value& x);
Value elu(const Value& x, double alpha = 1);
Value leaky_relu(const Value& x, double alpha = 0.01);
Value hard_swish(const Value& x);
Value hard_sigmoid(const Value& x);
Value mish(const Value& x);
Value softsign(const Value& x);
Value log_sigmoid(const Value& x);
Value clip(const Value& x, double low, double high);  ///< The derivative at either bound is 0.

Value softmax(const Value& x, int64_t axis = -1);
Value log_softmax(const Value& x, int64_t axis = -1);
/// Zeroes each element with probability `rate`, and scales the rest by 1 / (1 - rate). See `fold_in` for keys.
Value dropout(const Value& x, double rate, const Value& key);

struct CrossEntropyOptions {
  int64_t ignore_index = -100;
};
/// A loss for each label, from logits [..., C] and labels [...] that are integers or whole-valued floats.
/// The ignore index gives zero. Any other label outside [0, C) is an error when the graph runs.
Value softmax_cross_entropy_with_logits(const Value& logits, const Value& labels, CrossEntropyOptions options = {});
Value softmax_cross_entropy_backward(const Value& logits, const Value& labels, const Value& dy,
                                     CrossEntropyOptions options = {});

// Norms: population variance, with eps inside the root and statistics in at least f32. Gamma and beta may be null.

struct NormOptions {
  double eps = 1e-5;
  int64_t axis = -1;  ///< Layer and RMS norm cover the axes from this one on, and gamma and beta broadcast to those.
};
Value layer_norm(const Value& x, const Value& gamma, const Value& beta, NormOptions options = {});
Value layer_norm_backward_input(const Value& x, const Value& gamma, const Value& dy, NormOptions options = {});
Value layer_norm_backward_gamma(const Value& x, const Value& gamma, const Value& dy, NormOptions options = {});
Value layer_norm_backward_beta(const Value& x, const Value& gamma, const Value& dy, NormOptions options = {});

Value rms_norm(const Value& x, const Value& gamma, NormOptions options = {});
Value rms_norm(const Value& x, const Value& gamma, const Value& beta, NormOptions options = {});
Value rms_norm_backward_input(const Value& x, const Value& gamma, const Value& dy, NormOptions options = {});
Value rms_norm_backward_gamma(const Value& x, const Value& gamma, const Value& dy, NormOptions options = {});
Value rms_norm_backward_beta(const Value& x, const Value& gamma, const Value& dy, NormOptions options = {});

struct GroupNormOptions {
  int64_t groups = 1;
  double eps = 1e-5;
};
/// `x` is [N, C, ...], and gamma and beta are [C].
Value group_norm(const Value& x, const Value& gamma, const Value& beta, GroupNormOptions options);
Value group_norm_backward_input(const Value& x, const Value& gamma, const Value& dy, GroupNormOptions options);
Value group_norm_backward_gamma(const Value& x, const Value& gamma, const Value& dy, GroupNormOptions options);
Value group_norm_backward_beta(const Value& x, const Value& gamma, const Value& dy, GroupNormOptions options);

struct BatchNormOptions {
  double eps = 1e-5;
};
/// Normalises `x`, [N, C, ...], with given statistics. All else is [C].
Value batch_norm(const Value& x, const Value& gamma, const Value& beta, const Value& mean, const Value& variance,
                 BatchNormOptions options = {});
struct BatchNormResults {
  Value y, mean, variance;
};
/// Normalises `x` with its own statistics, and gives those too.
BatchNormResults batch_norm_training(const Value& x, const Value& gamma, const Value& beta,
                                     BatchNormOptions options = {});

enum class AdaNormKind { LayerNorm, RmsNorm };
struct AdaNormOptions {
  AdaNormKind kind = AdaNormKind::LayerNorm;
  double eps = 1e-5;
};
struct AdaNormGradients {
  Value dx, dscale, dshift;
};
/// norm(x) * (1 + scale) + shift, over the last axis. Scale and shift broadcast to `x`.
Value ada_layer_norm(const Value& x, const Value& scale, const Value& shift, AdaNormOptions options = {});
AdaNormGradients ada_layer_norm_backward(const Value& x, const Value& scale, const Value& shift, const Value& dy,
                                         AdaNormOptions options = {});
/// The three gradients, flattened and joined.
Value ada_layer_norm_backward_packed(const Value& x, const Value& scale, const Value& shift, const Value& dy,
                                     AdaNormOptions options = {});

// Convolutions and pools take [N, C, ...] with one to three spatial axes. A list of options is empty for the default,
// or has one entry for all axes, or one for each. Padding may also have two for each: all befores, then all afters.

struct ConvOptions {
  Ints stride;
  Ints padding;
  Ints dilation;
  int64_t groups = 1;
};
/// Weights are [C_out, C_in / groups, ...], and the bias is [C_out] or null.
Value conv(const Value& x, const Value& w, const Value& bias, const ConvOptions& options = {});
Value conv(const Value& x, const Value& w, const ConvOptions& options = {});
Value conv2d(const Value& x, const Value& w, const Value& bias, const ConvOptions& options = {});
Value conv2d(const Value& x, const Value& w, const ConvOptions& options = {});
Value conv2d_backward_input(const Value& x, const Value& w, const Value& dy, const ConvOptions& options = {});
Value conv2d_backward_weight(const Value& x, const Value& w, const Value& dy, const ConvOptions& options = {});

struct ConvTransposeOptions {
  Ints stride;
  Ints padding;
  Ints output_padding;
  Ints dilation;
  int64_t groups = 1;
};
/// Weights are [C_in, C_out / groups, ...].
Value conv_transpose(const Value& x, const Value& w, const Value& bias, const ConvTransposeOptions& options = {});
Value conv_transpose(const Value& x, const Value& w, const ConvTransposeOptions& options = {});

struct PoolOptions {
  Ints window;
  Ints stride;  ///< The window's size by default.
  Ints padding;
  Ints dilation;
  bool ceil_mode = false;      ///< Keeps a last window that starts before the end but overhangs it.
  bool count_padding = false;  ///< Whether an average divides by padded positions too.
};
/// The first maximum in row-major order takes the whole gradient, and padding never wins.
Value maxpool(const Value& x, const PoolOptions& options);
/// For each window, the winner's i32 position in its channel's flattened spatial axes.
Value maxpool_indices(const Value& x, const PoolOptions& options);
Value maxpool2d(const Value& x, const PoolOptions& options);
Value maxpool2d_backward(const Value& x, const Value& dy, const PoolOptions& options);
Value avgpool(const Value& x, const PoolOptions& options);
Value avgpool2d(const Value& x, const PoolOptions& options);

enum class ResizeMode { Nearest, Linear };
struct ResizeOptions {
  ResizeMode mode = ResizeMode::Linear;
  bool align_corners = false;  ///< For `Linear`; without it, pixel centres are aligned.
};
/// Gives the last axes of `x` these sizes.
Value resize(const Value& x, const Ints& sizes, ResizeOptions options = {});

// Attention. Fewer key heads than query heads is grouped-query attention. A fully masked row gives zeros.

enum class AttentionLayout { BHSD, BSHD };
enum class MaskKind { None, Causal, CausalTopLeft };

struct AttentionOptions {
  std::optional<double> scale;  ///< 1 / sqrt(D) by default.
  bool causal = false;
  std::optional<int64_t> window;  ///< A query sees only keys fewer than this many positions away.
  /// The position of the first query among the keys. By default the last query is at the last key.
  std::optional<int64_t> query_offset;
  Value mask;  ///< Bool, broadcasting to [B, H, queries, keys]. False hides a key.
  Value bias;  ///< Added to the scores, broadcasting likewise. Only -inf hides a key.
  double dropout = 0;
  Value dropout_key;
};
struct AttentionGradients {
  Value dq, dk, dv, dbias;
};
Value attention(const Value& q, const Value& k, const Value& v, AttentionLayout layout,
                const AttentionOptions& options = {});
Value attention(const Value& q, const Value& k, const Value& v, AttentionLayout layout, MaskKind mask);
AttentionGradients attention_backward(const Value& q, const Value& k, const Value& v, const Value& dy,
                                      AttentionLayout layout, const AttentionOptions& options = {});
AttentionGradients attention_backward(const Value& q, const Value& k, const Value& v, const Value& dy,
                                      AttentionLayout layout, MaskKind mask);

struct RotaryOptions {
  bool interleaved = false;  ///< Pairs neighbours, instead of the two halves of the last axis.
};
/// Rotates pairs in the last axis, of size D. `cos` and `sin` broadcast to the shape of `x` with D / 2 there.
Value rotary_embedding(const Value& x, const Value& cos, const Value& sin, RotaryOptions options = {});

}  // namespace cotan
