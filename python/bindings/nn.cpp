// The neural-network ops of cotan/nn.h.
#include "conversions.h"

COTAN_RECORD(cotan::BatchNormResults, BatchNormResults, it.y, it.mean, it.variance);
COTAN_RECORD(cotan::AdaNormGradients, AdaNormGradients, it.dx, it.dscale, it.dshift);
COTAN_RECORD(cotan::AttentionGradients, AttentionGradients, it.dq, it.dk, it.dv, bindings::or_none(it.dbias));

namespace bindings {
namespace {

using MaybeValue = const std::optional<Value>&;
using MaybeReal = std::optional<double>;
using MaybeInteger = std::optional<int64_t>;

Value or_null(MaybeValue value) { return value.value_or(Value()); }

void bind_activations(nb::module_& module) {
  COTAN_ENUM(module, Activation, "The functions that `activation` applies.", Relu, Gelu, GeluTanh, Silu, Sigmoid, Tanh,
             Exp, Log, Sqrt, Rsqrt, Neg, Abs, Reciprocal, Sin, Cos, Tan, Atan, Erf, Round, Floor, Ceil, Sign, Softplus,
             Elu, LeakyRelu, HardSwish, HardSigmoid, Mish, Softsign, LogSigmoid, Clip);
  module.def(
      "activation",
      [](Like<Activation> kind, const Value& x, MaybeReal alpha, MaybeReal beta) {
        return activation(*kind, x, {alpha, beta});
      },
      "kind"_a, "x"_a, nb::kw_only(), "alpha"_a = nb::none(), "beta"_a = nb::none(),
      "Any activation. `Elu` and `LeakyRelu` take alpha, and `HardSigmoid` and `Clip` take beta too.");
  module.def(
      "activation_backward",
      [](Like<Activation> kind, const Value& x, const Value& dy, MaybeReal alpha, MaybeReal beta) {
        return activation_backward(*kind, x, dy, {alpha, beta});
      },
      "kind"_a, "x"_a, "dy"_a, nb::kw_only(), "alpha"_a = nb::none(), "beta"_a = nb::none(),
      "The gradient of `activation` for `x`.");

  const auto plain = [&](const char* name, decltype(&relu) op, const char* doc) { module.def(name, op, "x"_a, doc); };
  plain("relu", relu, "max(x, 0). NaN is passed on, and the derivative at 0 is 0.");
  plain("gelu", gelu, "GELU, in its exact form with erf.");
  plain("gelu_tanh", gelu_tanh, "GELU, approximated with tanh.");
  plain("silu", silu, "x * sigmoid(x).");
  plain("softplus", softplus, "log(1 + exp(x)).");
  plain("hard_swish", hard_swish, "x * hard_sigmoid(x).");
  plain("hard_sigmoid", hard_sigmoid, "clip(x / 6 + 0.5, 0, 1).");
  plain("mish", mish, "x * tanh(softplus(x)).");
  plain("softsign", softsign, "x / (1 + |x|).");
  plain("log_sigmoid", log_sigmoid, "log(sigmoid(x)).");
  module.def("relu_backward", &relu_backward, "x"_a, "dy"_a, "The gradient of `relu` for `x`.");
  module.def("elu", &elu, "x"_a, "alpha"_a = 1.0, "x, or alpha * (exp(x) - 1) below 0.");
  module.def("leaky_relu", &leaky_relu, "x"_a, "alpha"_a = 0.01, "x, or alpha * x below 0.");
  module.def("clip", &clip, "x"_a, "low"_a, "high"_a, "Bounds `x`. The derivative at either bound is 0.");
  module.def("dropout", &dropout, "x"_a, "rate"_a, "key"_a,
             "Zeroes each element with probability `rate`, and scales the rest by 1 / (1 - rate).");
}

void bind_softmax(nb::module_& module) {
  module.def("softmax", &softmax, "x"_a, "axis"_a = -1, "exp(x), scaled to sum to 1 along `axis`.");
  module.def("log_softmax", &log_softmax, "x"_a, "axis"_a = -1, "log(softmax(x)), without its underflow.");
  const auto ignore_index = "ignore_index"_a = CrossEntropyOptions().ignore_index;
  module.def(
      "softmax_cross_entropy_with_logits",
      [](const Value& logits, const Value& labels, int64_t ignored) {
        return softmax_cross_entropy_with_logits(logits, labels, {ignored});
      },
      "logits"_a, "labels"_a, nb::kw_only(), ignore_index,
      "A loss for each label, from logits [..., C] and labels [...]. The ignore index gives zero.");
  module.def(
      "softmax_cross_entropy_backward",
      [](const Value& logits, const Value& labels, const Value& dy, int64_t ignored) {
        return softmax_cross_entropy_backward(logits, labels, dy, {ignored});
      },
      "logits"_a, "labels"_a, "dy"_a, nb::kw_only(), ignore_index, "The gradient of that loss for the logits.");
}

/// A norm and its three backward ops. Their options are `eps` and one integer, which `make_options` puts in its place.
template <class Options>
void bind_norm(nb::module_& module, const std::string& name, const char* doc, const nb::arg_v& integer,
               Options (*make_options)(int64_t, double),
               const std::array<Value (*)(const Value&, const Value&, const Value&, Options), 4>& ops) {
  const auto eps = "eps"_a = Options().eps;
  module.def(
      name.c_str(),
      [op = ops[0], make_options](const Value& x, MaybeValue gamma, MaybeValue beta, int64_t setting, double epsilon) {
        return op(x, or_null(gamma), or_null(beta), make_options(setting, epsilon));
      },
      "x"_a, "gamma"_a = nb::none(), "beta"_a = nb::none(), nb::kw_only(), integer, eps, doc);
  for (int i = 1; const std::string operand : {"input", "gamma", "beta"}) {
    module.def((name + "_backward_" + operand).c_str(),
               [op = ops[i++], make_options](const Value& x, MaybeValue gamma, const Value& dy, int64_t setting,
                                             double epsilon) {
                 return op(x, or_null(gamma), dy, make_options(setting, epsilon));
               },
               "x"_a, "gamma"_a.none(), "dy"_a, nb::kw_only(), integer, eps,
               ("The gradient of `" + name + "` for its " + operand + ".").c_str());
  }
}

void bind_norms(nb::module_& module) {
  const auto from_axis = [](int64_t axis, double eps) { return NormOptions{eps, axis}; };
  bind_norm<NormOptions>(module, "layer_norm",
                         "Gives the axes from `axis` on mean 0 and variance 1, then scales and shifts.", "axis"_a = -1,
                         from_axis,
                         {layer_norm, layer_norm_backward_input, layer_norm_backward_gamma, layer_norm_backward_beta});
  bind_norm<NormOptions>(
      module, "rms_norm", "Gives the axes from `axis` on a mean square of 1, then scales and shifts.", "axis"_a = -1,
      from_axis, {rms_norm, rms_norm_backward_input, rms_norm_backward_gamma, rms_norm_backward_beta});
  bind_norm<GroupNormOptions>(
      module, "group_norm", "Normalises [N, C, ...] for each sample and group of channels. Gamma and beta are [C].",
      "groups"_a = 1, [](int64_t groups, double eps) { return GroupNormOptions{groups, eps}; },
      {group_norm, group_norm_backward_input, group_norm_backward_gamma, group_norm_backward_beta});

  const auto eps = "eps"_a = BatchNormOptions().eps;
  module.def(
      "batch_norm",
      [](const Value& x, MaybeValue gamma, MaybeValue beta, const Value& mean, const Value& variance, double epsilon) {
        return batch_norm(x, or_null(gamma), or_null(beta), mean, variance, {epsilon});
      },
      "x"_a, "gamma"_a.none(), "beta"_a.none(), "mean"_a, "variance"_a, nb::kw_only(), eps,
      "Normalises [N, C, ...] with given statistics. All else is [C].");
  module.def(
      "batch_norm_training",
      [](const Value& x, MaybeValue gamma, MaybeValue beta, double epsilon) {
        return batch_norm_training(x, or_null(gamma), or_null(beta), {epsilon});
      },
      "x"_a, "gamma"_a = nb::none(), "beta"_a = nb::none(), nb::kw_only(), eps,
      "Normalises `x` with its own statistics, and gives those too.");
}

void bind_adaptive_norm(nb::module_& module) {
  COTAN_ENUM(module, AdaNormKind, "The norm inside `ada_layer_norm`.", LayerNorm, RmsNorm);
  const auto kind = "kind"_a = AdaNormKind::LayerNorm;
  const auto eps = "eps"_a = AdaNormOptions().eps;
  module.def(
      "ada_layer_norm",
      [](const Value& x, const Value& scale, const Value& shift, Like<AdaNormKind> norm, double epsilon) {
        return ada_layer_norm(x, scale, shift, {*norm, epsilon});
      },
      "x"_a, "scale"_a, "shift"_a, nb::kw_only(), kind, eps, "norm(x) * (1 + scale) + shift, over the last axis.");
  const auto backward = [&](const char* name, auto* op, const char* doc) {
    module.def(
        name,
        [op](const Value& x, const Value& scale, const Value& shift, const Value& dy, Like<AdaNormKind> norm,
             double epsilon) { return op(x, scale, shift, dy, {*norm, epsilon}); },
        "x"_a, "scale"_a, "shift"_a, "dy"_a, nb::kw_only(), kind, eps, doc);
  };
  backward("ada_layer_norm_backward", ada_layer_norm_backward, "The three gradients of `ada_layer_norm`.");
  backward("ada_layer_norm_backward_packed", ada_layer_norm_backward_packed, "Those gradients, flattened and joined.");
}

void bind_convolutions(nb::module_& module) {
  const auto stride = "stride"_a = 1, padding = "padding"_a = 0, dilation = "dilation"_a = 1, groups = "groups"_a = 1;
  const auto convolution = [&](const char* name, decltype(&conv2d_backward_input) op, const auto& third,
                               const char* doc) {
    module.def(
        name,
        [op](const Value& x, const Value& w, MaybeValue operand, Like<Ints> strides, Like<Ints> paddings,
             Like<Ints> dilations, int64_t group_count) {
          return op(x, w, or_null(operand), {*strides, *paddings, *dilations, group_count});
        },
        "x"_a, "w"_a, third, nb::kw_only(), stride, padding, dilation, groups, doc);
  };
  convolution("conv", conv, "bias"_a = nb::none(),
              "Convolves [N, C, ...], with one to three spatial axes, by weights [C_out, C / groups, ...].\n"
              "An option is one number or one for each axis. Padding may also be all befores, then all afters.");
  convolution("conv2d", conv2d, "bias"_a = nb::none(), "`conv`, for exactly two spatial axes.");
  convolution("conv2d_backward_input", conv2d_backward_input, "dy"_a, "The gradient of `conv2d` for `x`.");
  convolution("conv2d_backward_weight", conv2d_backward_weight, "dy"_a, "The gradient of `conv2d` for `w`.");
  module.def(
      "conv_transpose",
      [](const Value& x, const Value& w, MaybeValue bias, Like<Ints> strides, Like<Ints> paddings, Like<Ints> extra,
         Like<Ints> dilations, int64_t group_count) {
        return conv_transpose(x, w, or_null(bias), {*strides, *paddings, *extra, *dilations, group_count});
      },
      "x"_a, "w"_a, "bias"_a = nb::none(), nb::kw_only(), stride, padding, "output_padding"_a = 0, dilation, groups,
      "The adjoint of `conv`. Weights are [C_in, C_out / groups, ...].");

  COTAN_ENUM(module, ResizeMode, "How `resize` interpolates.", Nearest, Linear);
  module.def(
      "resize",
      [](const Value& x, Like<Ints> sizes, Like<ResizeMode> mode, bool align_corners) {
        return resize(x, *sizes, {*mode, align_corners});
      },
      "x"_a, "sizes"_a, nb::kw_only(), "mode"_a = ResizeMode::Linear, "align_corners"_a = false,
      "Gives the last axes of `x` these sizes.");
}

void bind_pools(nb::module_& module) {
  const auto stride = "stride"_a = nb::none();
  const auto padding = "padding"_a = 0, dilation = "dilation"_a = 1;
  const auto pool = [&](const char* name, decltype(&maxpool) op, const char* doc) {
    module.def(
        name,
        [op](const Value& x, Like<Ints> window, Like<Ints> strides, Like<Ints> paddings, Like<Ints> dilations,
             bool ceil_mode, bool count_padding) {
          return op(x, {*window, *strides, *paddings, *dilations, ceil_mode, count_padding});
        },
        "x"_a, "window"_a, nb::kw_only(), stride, padding, dilation, "ceil_mode"_a = false, "count_padding"_a = false,
        doc);
  };
  pool("maxpool", maxpool, "The maximum of each window of [N, C, ...]. The stride is the window's size by default.");
  pool("maxpool2d", maxpool2d, "`maxpool`, for exactly two spatial axes.");
  pool("maxpool_indices", maxpool_indices, "Each winner's i32 position in its channel's flattened spatial axes.");
  pool("avgpool", avgpool, "The mean of each window of [N, C, ...]. With `count_padding` it counts padded positions.");
  pool("avgpool2d", avgpool2d, "`avgpool`, for exactly two spatial axes.");
  module.def(
      "maxpool2d_backward",
      [](const Value& x, const Value& dy, Like<Ints> window, Like<Ints> strides, Like<Ints> paddings,
         Like<Ints> dilations,
         bool ceil_mode) { return maxpool2d_backward(x, dy, {*window, *strides, *paddings, *dilations, ceil_mode}); },
      "x"_a, "dy"_a, "window"_a, nb::kw_only(), stride, padding, dilation, "ceil_mode"_a = false,
      "The gradient of `maxpool2d`. The first maximum in row-major order takes it whole.");
}

/// Attention or its backward op, which has one operand more.
template <class Result, class... Operands>
void bind_attention_op(nb::module_& module, const char* name,
                       Result (*op)(std::type_identity_t<const Operands&>..., AttentionLayout, const AttentionOptions&),
                       const char* doc, const auto&... operand_names) {
  module.def(
      name,
      [op](const Operands&... operands, Like<AttentionLayout> layout, MaybeReal scale, bool causal, MaybeInteger window,
           MaybeInteger query_offset, MaybeValue mask, MaybeValue bias, double rate, MaybeValue key) {
        return op(operands..., *layout,
                  {scale, causal, window, query_offset, or_null(mask), or_null(bias), rate, or_null(key)});
      },
      operand_names..., "layout"_a, nb::kw_only(), "scale"_a = nb::none(), "causal"_a = false, "window"_a = nb::none(),
      "query_offset"_a = nb::none(), "mask"_a = nb::none(), "bias"_a = nb::none(), "dropout"_a = 0.0,
      "dropout_key"_a = nb::none(), doc);
}

void bind_attention(nb::module_& module) {
  COTAN_ENUM(module, AttentionLayout, "The order of batch, heads, sequence and depth.", BHSD, BSHD);
  bind_attention_op<Value, Value, Value, Value>(
      module, "attention", attention,
      "softmax(scale * q k^T + bias) v. Fewer key heads than query heads is grouped-query attention.\n"
      "`mask` is bool and False hides a key; it and `bias` broadcast to [B, H, queries, keys].\n"
      "`query_offset` is the first query's position among the keys. By default the last query is at the last key.",
      "q"_a, "k"_a, "v"_a);
  bind_attention_op<AttentionGradients, Value, Value, Value, Value>(
      module, "attention_backward", attention_backward, "The gradients of `attention`.", "q"_a, "k"_a, "v"_a, "dy"_a);
  module.def(
      "rotary_embedding",
      [](const Value& x, const Value& cos, const Value& sin, bool interleaved) {
        return rotary_embedding(x, cos, sin, {interleaved});
      },
      "x"_a, "cos"_a, "sin"_a, nb::kw_only(), "interleaved"_a = false,
      "Rotates pairs in the last axis: its two halves, or neighbours. `cos` and `sin` are half as long there.");
}

}  // namespace

void bind_nn(nb::module_& module) {
  bind_activations(module);
  bind_softmax(module);
  bind_norms(module);
  bind_adaptive_norm(module);
  bind_convolutions(module);
  bind_pools(module);
  bind_attention(module);
}

}  // namespace bindings
