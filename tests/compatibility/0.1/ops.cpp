// Every op of version 0.1, with every option. It prints each result's type and a weighted sum: see ops.txt.
#include <cotan/cotan.h>

#include <cmath>
#include <cstdio>

using namespace cotan;

namespace {

Graph g;  // NOLINT(cert-err58-cpp)

void show(const char* name, const Value& value) {
  g.set_outputs({value});
  const Tensor result = Session(Device::Cpu).compile(g).run()[0];
  double total = 0, place = 0;
  for (const double element : result.to_vector<double>()) total += element * std::cos(++place);
  std::printf("%s %s %.6g\n", name, to_string(result.type()).c_str(), total);
}
#define SHOW(op, ...) show(#op, op(__VA_ARGS__))

Value normal(const Shape& shape, uint64_t seed = 6) { return g.constant(Tensor::normal(shape, seed)); }

void arrays() {
  const Value x = normal({2, 3}), y = normal({2, 3}, 2), positive = abs(x) + 1, i = g.iota({2, 3}, 1, DType::I64);
  const Value key = g.constant(Tensor({1U, 2U}, {2}));
  SHOW(full_like, x, 2), SHOW(cast, x * 4, DType::I32), SHOW(stop_gradient, x);
  SHOW(neg, x), SHOW(abs, x), SHOW(sign, x), SHOW(exp, x), SHOW(expm1, x), SHOW(log, positive), SHOW(log1p, positive);
  SHOW(sqrt, positive), SHOW(rsqrt, positive), SHOW(reciprocal, positive), SHOW(sin, x), SHOW(cos, x), SHOW(tan, x);
  SHOW(atan, x), SHOW(tanh, x), SHOW(sigmoid, x), SHOW(erf, x), SHOW(floor, x), SHOW(ceil, x), SHOW(round, x);
  SHOW(is_nan, log(x)), SHOW(is_finite, log(x)), SHOW(fmod, x, 0.3), SHOW(remainder, x, 0.3), SHOW(pow, positive, y);
  SHOW(maximum, x, y), SHOW(minimum, x, 0), SHOW(equal, i, 1), SHOW(not_equal, i, 1), SHOW(where, x > 0, y, 2);
  show("arithmetic", -x + y * 2 - 1 / positive);
  show("bits", ((~i & 6) | (i << 3)) ^ (i >> 1));
  show("comparisons", (x < y) ^ (x <= 0) ^ (y > 0) ^ (i >= 1));

  SHOW(sum, x), SHOW(mean, x), SHOW(prod, x), SHOW(reduce_max, x), SHOW(reduce_min, x);
  SHOW(sum, x, {0}, {.keep_dims = true}), SHOW(mean, x, {1}), SHOW(prod, x, {-1}), SHOW(reduce_max, x, {0});
  SHOW(reduce_min, x, {1}), SHOW(argmax, x, 0), SHOW(argmin, x), SHOW(cumsum, x, 1), SHOW(argsort, x);
  SHOW(sort, x, {.axis = 0, .descending = true});

  SHOW(reshape, x, {3, -1}), SHOW(reshape_like, flatten(x), y), SHOW(flatten, x, 0), SHOW(unsqueeze, x, {1});
  SHOW(squeeze, unsqueeze(x, {0}), {0}), SHOW(transpose, x), SHOW(transpose, x, {1, 0}), SHOW(move_axis, x, 0, 1);
  SHOW(broadcast_to, x, {2, 2, 3}), SHOW(reverse, x, {1}), SHOW(slice, x, 1, {.start = 0, .stop = 3, .step = 2});
  SHOW(concat, {x, y}, 1), SHOW(stack, {x, y}, 1), show("split", split(x, {1, 2}, 1)[1]), SHOW(tile, x, {2, 1});
  for (const PadMode mode : {PadMode::Constant, PadMode::Edge, PadMode::Reflect, PadMode::Wrap})
    SHOW(pad, x, {0, 2}, {1, 0}, {.mode = mode, .value = 3});
  SHOW(gather, x, i, 1), SHOW(gather_along, x, 2 - i, 1), SHOW(one_hot, i, 4, DType::F32),
      SHOW(matmul, x, transpose(y));
  for (const ScatterMode mode :
       {ScatterMode::Replace, ScatterMode::Add, ScatterMode::Mul, ScatterMode::Max, ScatterMode::Min})
    SHOW(scatter_along, x, i / 2, y, 1, mode);
  SHOW(fold_in, key, 7), SHOW(random_bits, key, {3}), SHOW(random_uniform, key, {3}, DType::F32);
  SHOW(random_normal, key, {3}), SHOW(dropout, x, 0.25, key);
}

void activations() {
  const Value x = normal({2, 3}), dy = normal({2, 3}, 2), labels = g.iota({2});
  SHOW(relu, x), SHOW(gelu, x), SHOW(gelu_tanh, x), SHOW(silu, x), SHOW(softplus, x), SHOW(elu, x, 0.5);
  SHOW(leaky_relu, x, 0.2), SHOW(hard_swish, x), SHOW(hard_sigmoid, x), SHOW(mish, x), SHOW(softsign, x);
  SHOW(log_sigmoid, x), SHOW(clip, x, -0.5, 0.5), SHOW(softmax, x, 0), SHOW(log_softmax, x), SHOW(relu_backward, x, dy);
  SHOW(activation_backward, Activation::Clip, x, dy, {.alpha = -1, .beta = 1});
  using enum Activation;
  for (const Activation kind :
       {Relu,     Gelu,       GeluTanh,  Silu,      Sigmoid,     Tanh, Exp,      Log,        Sqrt,  Rsqrt, Neg,
        Abs,      Reciprocal, Sin,       Cos,       Tan,         Atan, Erf,      Round,      Floor, Ceil,  Sign,
        Softplus, Elu,        LeakyRelu, HardSwish, HardSigmoid, Mish, Softsign, LogSigmoid, Clip})
    SHOW(activation, kind, abs(x) + 0.1);
  SHOW(softmax_cross_entropy_with_logits, x, labels, {.ignore_index = 0});
  SHOW(softmax_cross_entropy_backward, x, labels, normal({2}));
}

void norms() {
  const Value x = normal({2, 4, 4}), dy = normal({2, 4, 4}, 2), gamma = normal({4}, 3), beta = normal({4}, 4);
  SHOW(layer_norm, x, gamma, beta, {.eps = 0.1, .axis = 1}), SHOW(layer_norm_backward_input, x, gamma, dy);
  SHOW(layer_norm_backward_gamma, x, gamma, dy), SHOW(layer_norm_backward_beta, x, gamma, dy);
  SHOW(rms_norm, x, gamma), SHOW(rms_norm, x, gamma, beta), SHOW(rms_norm_backward_input, x, gamma, dy);
  SHOW(rms_norm_backward_gamma, x, gamma, dy), SHOW(rms_norm_backward_beta, x, gamma, dy);
  const GroupNormOptions groups{.groups = 2, .eps = 0.1};
  SHOW(group_norm, x, gamma, beta, groups), SHOW(group_norm_backward_input, x, gamma, dy, groups);
  SHOW(group_norm_backward_gamma, x, gamma, dy, groups), SHOW(group_norm_backward_beta, x, gamma, dy, groups);
  SHOW(batch_norm, x, gamma, beta, beta, abs(gamma), {.eps = 0.1});
  const BatchNormResults trained = batch_norm_training(x, gamma, beta);
  show("batch_norm_training", trained.y + trained.mean * trained.variance);
  SHOW(ada_layer_norm, x, gamma, beta, {.kind = AdaNormKind::RmsNorm, .eps = 0.1});
  const AdaNormGradients gradients = ada_layer_norm_backward(x, gamma, beta, dy, {AdaNormKind::LayerNorm});
  show("ada_layer_norm_backward", gradients.dx + gradients.dscale * gradients.dshift);
  SHOW(ada_layer_norm_backward_packed, x, gamma, beta, dy);
}

void windows() {
  const Value x = normal({1, 2, 5, 5}), w = normal({2, 2, 3, 3}, 2), bias = normal({2}, 3),
              dy = normal({1, 2, 3, 3}, 4);
  SHOW(conv, x, normal({2, 1, 2, 2}), bias, {.stride = {2}, .padding = {1, 0}, .dilation = {2}, .groups = 2});
  SHOW(conv, x, w), SHOW(conv2d, x, w), SHOW(conv2d, x, w, bias), SHOW(conv2d_backward_input, x, w, dy);
  SHOW(conv2d_backward_weight, x, w, dy), SHOW(conv_transpose, x, w);
  SHOW(conv_transpose, x, w, bias,
       {.stride = {2}, .padding = {1}, .output_padding = {1}, .dilation = {1}, .groups = 1});
  const PoolOptions pool{.window = {2}, .ceil_mode = true};
  SHOW(maxpool, x, {.window = {2}, .stride = {1}, .padding = {1}, .dilation = {2}}), SHOW(maxpool_indices, x, pool);
  SHOW(maxpool2d, x, pool), SHOW(maxpool2d_backward, x, dy, pool), SHOW(avgpool2d, x, pool);
  SHOW(avgpool, x, {.window = {3}, .padding = {1}, .count_padding = true});
  SHOW(resize, x, {7, 3}, {.mode = ResizeMode::Linear, .align_corners = true}),
      SHOW(resize, x, {7}, {ResizeMode::Nearest});
}

void attentions() {
  using enum AttentionLayout;
  const Value q = normal({1, 2, 3, 4}), k = normal({1, 2, 3, 4}, 2), v = normal({1, 2, 3, 4}, 3), bias = normal({3, 3});
  const AttentionOptions options{.scale = 0.3,
                                 .causal = true,
                                 .window = 3,
                                 .query_offset = 1,
                                 .mask = bias > -1.3,
                                 .bias = bias,
                                 .dropout = 0.25,
                                 .dropout_key = g.constant(Tensor({1U, 2U}, {2}))};
  SHOW(attention, q, k, v, BHSD, options);
  for (const MaskKind mask : {MaskKind::None, MaskKind::Causal, MaskKind::CausalTopLeft})
    SHOW(attention, q, k, v, BSHD, mask);
  const AttentionGradients gradients = attention_backward(q, k, v, q, BHSD, options);
  show("attention_backward", gradients.dq + gradients.dk * gradients.dv + sum(abs(gradients.dbias)));
  show("attention_backward", attention_backward(q, k, v, q, BSHD, MaskKind::Causal).dq);
  SHOW(rotary_embedding, q, normal({3, 2}), normal({3, 2}, 2), {.interleaved = true});
}

}  // namespace

int main() {
  for (const auto family : {arrays, activations, norms, windows, attentions}) family();
}
