// The conformance table. Sizes are odd, so that vectors and tiles leave tails.
// A new row also needs its twin in tests/python/jax_twins.py.
#include "conformance/table.h"

#include <cmath>

#include "cotan/loops.h"
#include "cotan/recurrent.h"
#include "cotan/transforms.h"
#include "ops/all_reduce.h"
#include "ops/building.h"
#include "ops/cached_attention.h"
#include "ops/integer.h"
#include "ops/linear_cross_entropy.h"
#include "ops/quantized.h"
#include "ops/recurrent.h"
#include "ops/sampling.h"
#include "ops/suppression.h"
#include "ops/trees.h"

namespace cotan::conformance {
namespace {

using Cases = std::vector<Case>;
using X = const Values&;
using enum AttentionLayout;

Data normal(const Shape& shape) { return {shape}; }
Data between(const Shape& shape, double low, double high) { return {shape, DType::F32, low, high}; }
Data positive(const Shape& shape) { return between(shape, 0.5, 2); }
Data integers(const Shape& shape, double low, double high, DType dtype = DType::I64) {
  return {shape, dtype, low, high};
}
Data flags(const Shape& shape) { return integers(shape, 0, 2, DType::Bool); }
Data key() { return integers({2}, 0, 4e9, DType::U32); }

Value joined(const Values& parts) {
  Values flat;
  for (const Value& part : parts) {
    if (part) flat.push_back(cast(flatten(part), parts[0].dtype()));
  }
  return concat(flat);
}

void add_activations(Cases& cases) {
  using enum Activation;
  const std::pair<const char*, Activation> kinds[] = {
      // clang-format off
      {"relu", Relu}, {"gelu", Gelu}, {"gelu_tanh", GeluTanh}, {"silu", Silu}, {"sigmoid", Sigmoid}, {"tanh", Tanh},
      {"exp", Exp}, {"log", Log}, {"sqrt", Sqrt}, {"rsqrt", Rsqrt}, {"neg", Neg}, {"abs", Abs},
      {"reciprocal", Reciprocal}, {"sin", Sin}, {"cos", Cos}, {"tan", Tan}, {"atan", Atan}, {"erf", Erf},
      {"round", Round}, {"floor", Floor}, {"ceil", Ceil}, {"sign", Sign}, {"softplus", Softplus}, {"elu", Elu},
      {"leaky_relu", LeakyRelu}, {"hard_swish", HardSwish}, {"hard_sigmoid", HardSigmoid}, {"mish", Mish},
      {"softsign", Softsign}, {"log_sigmoid", LogSigmoid}, {"clip", Clip},
      // clang-format on
  };
  for (const auto& entry : kinds) {
    const std::string name = entry.first;
    const Activation kind = entry.second;
    const bool needs_positive = kind == Log || kind == Sqrt || kind == Rsqrt || kind == Reciprocal;
    const bool is_flat = kind == Round || kind == Floor || kind == Ceil || kind == Sign;
    const Data x =
        needs_positive ? positive({3, 37}) : (kind == Tan ? between({3, 37}, -1.3, 1.3) : between({3, 37}, -7, 7));
    cases.push_back({name, {x}, [=](X v) { return activation(kind, v[0]); }, is_flat});
    // Adding x keeps its gradient from being all zeros where the activation is piecewise linear.
    cases.push_back({name + "_backward", {x, normal({3, 37})}, [=](X v) {
                       return activation_backward(kind, v[0], v[1]) + v[0] + v[1] * 0.5;
                     }});
  }
}

Cases elementwise() {
  const Data a = normal({5, 1, 19}), b = normal({3, 19});
  const Data i = integers({3, 21}, -50, 50), j = integers({21}, 1, 7);
  const Data word = integers({3, 21}, 0, 4e9, DType::U32), places = integers({21}, 0, 32, DType::U32);
  return {
      {"expm1", {b}, [](X v) { return expm1(v[0]); }},
      {"log1p", {positive({37})}, [](X v) { return log1p(v[0]); }},
      {"relu_backward_op", {b, b}, [](X v) { return relu_backward(v[0], v[1]) + v[0]; }},
      {"add", {a, b}, [](X v) { return v[0] + v[1]; }},
      {"sub", {a, b}, [](X v) { return v[0] - v[1]; }},
      {"mul", {a, normal({})}, [](X v) { return v[0] * v[1]; }},
      {"div", {a, positive({3, 1})}, [](X v) { return v[0] / v[1]; }},
      {"pow", {positive({3, 19}), b}, [](X v) { return pow(v[0], v[1]); }},
      {"pow_whole", {b}, [](X v) { return pow(v[0], 2) + pow(v[0], 3) + pow(v[0], 4); }},
      {"fmod", {between({3, 19}, -9, 9), positive({19})}, [](X v) { return fmod(v[0], v[1]); }},
      {"remainder", {between({3, 19}, -9, 9), positive({19})}, [](X v) { return remainder(v[0], v[1]); }},
      {"maximum", {a, b}, [](X v) { return maximum(v[0], v[1]); }},
      {"minimum", {a, b}, [](X v) { return minimum(v[0], v[1]); }},
      {"where", {flags({3, 1}), a, b}, [](X v) { return where(v[0], v[1], v[2]); }},
      {"compare", {a, b}, [](X v) { return joined({v[0] < v[1], v[0] >= v[1], equal(round(v[0]), round(v[1]))}); }},
      {"logic", {flags({3, 21}), flags({21})}, [](X v) { return joined({v[0] & v[1], v[0] | ~v[1], v[0] ^ v[1]}); }},
      {"cast_to_integer", {between({37}, -90, 90)}, [](X v) { return cast(v[0], DType::I32); }},
      {"cast_from_integer", {i, normal({21})}, [](X v) { return cast(v[0], v[1].dtype()) * v[1]; }},
      {"stop_gradient", {b}, [](X v) { return stop_gradient(round(v[0])) * v[0]; }},
      {"barrier", {b}, [](X v) { return emit(OpKind::Barrier, {sin(v[0]), v[0]}) * sin(v[0]); }},
      {"all_reduce_alone",
       {b, normal({19})},
       [](X v) {
         const Values sums = all_reduce({widen(sin(v[0])), widen(v[1])}, nullptr);
         return cast(sums[0] * sums[1], v[0].dtype());
       }},
      {"custom_gradient",
       {b, normal({19})},
       [](X v) {
         return custom_gradient(exp(v[0]) * v[1], v, [](X operands, const Value& y, const Value& dy) {
           return Values{dy * y, sum(dy * exp(operands[0]), {0})};
         });
       }},
      {"integer_arithmetic",
       {i, j},
       [](X v) {
         return joined({v[0] * v[1] - v[1], v[0] / v[1], fmod(v[0], v[1]), remainder(v[0], -v[1]), pow(v[0], v[1])});
       }},
      {"integer_extrema",
       {i, j},
       [](X v) { return joined({maximum(v[0], v[1]), minimum(v[0], v[1]), abs(v[0]), sign(v[0])}); }},
      {"narrow_integers",
       {integers({37}, -128, 128, DType::I8), integers({37}, 0, 256, DType::U8)},
       [](X v) { return cast(v[0] * v[0], DType::I32) + cast(v[1] + v[1], DType::I32); }},
      {"bitwise",
       {word, places},
       [](X v) { return joined({v[0] << v[1], v[0] >> v[1], (v[0] & ~v[1]) ^ (v[0] | v[1])}); }},
      {"random_bits", {key()}, [](X v) { return random_bits(v[0], {3, 37}); }},
      {"dropout", {normal({3, 37}), key()}, [](X v) { return dropout(v[0], 0.3, v[1]); }},
  };
}

Cases reductions() {
  const Data x = normal({5, 7, 19});
  return {
      {"sum_all", {x}, [](X v) { return sum(v[0]); }},
      {"sum_rows", {normal({7, 301})}, [](X v) { return sum(v[0], {-1}); }},
      {"sum_columns", {normal({301, 21})}, [](X v) { return sum(v[0], {0}, {.keep_dims = true}); }},
      {"mean_apart", {x}, [](X v) { return mean(v[0], {0, 2}); }},
      {"prod", {between({3, 5, 7}, 0.7, 1.3)}, [](X v) { return prod(v[0], {0, 2}); }},
      {"reduce_max", {x}, [](X v) { return reduce_max(v[0], {1}); }},
      {"reduce_min", {x}, [](X v) { return reduce_min(v[0], {0, 2}); }},
      {"integer_sum", {integers({7, 37}, -99, 99)}, [](X v) { return sum(v[0], {1}) + reduce_max(v[0], {1}); }},
      {"any_all", {flags({19, 3})}, [](X v) { return joined({reduce_max(v[0], {1}), reduce_min(v[0], {1})}); }},
      {"argmax", {x}, [](X v) { return joined({argmax(v[0]), argmin(v[0], 1)}); }},
      {"argmax_bool", {flags({5, 37})}, [](X v) { return joined({argmax(v[0]), argmin(v[0], 1)}); }},
      {"cumsum", {x}, [](X v) { return cumsum(v[0], 1) + cumsum(v[0]); }},
      {"sort", {normal({3, 7, 5})}, [](X v) { return sort(v[0], {.axis = 1, .descending = true}); }},
      {"non_max_suppression",
       {between({2, 37, 2}, 0, 0.5), between({2, 37, 2}, 0.5, 1), normal({2, 3, 37})},
       [](X v) {
         return non_max_suppression(concat({v[0], v[1]}, 2), v[2], v[2].graph().full({}, 0.25, v[2].dtype()), 7);
       }},
      {"sum_empty", {normal({3, 0}), normal({3})}, [](X v) { return sum(v[0], {1}) + v[1]; }},
  };
}

Cases movement() {
  const Data x = normal({5, 7, 19}), table = normal({11, 19});
  const auto scatter = [](ScatterMode mode) { return [=](X v) { return scatter_along(v[0], v[1], v[2], 0, mode); }; };
  const std::vector<Data> scattered{normal({9, 5}), integers({7, 5}, -9, 9), normal({7, 5})};
  const auto padded = [](PadMode mode) { return [=](X v) { return pad(v[0], {0, 2, 3}, {1, 0, 4}, {mode, 1.5}); }; };
  return {
      {"transpose", {x}, [](X v) { return reshape(transpose(v[0], {2, 0, 1}), {-1, 5}); }},
      {"broadcast", {normal({7, 1})}, [](X v) { return broadcast_to(v[0], {3, 7, 19}); }},
      {"slice", {x}, [](X v) { return slice(slice(v[0], 2, {1, -1, 3}), 1, {5, {}, -2}); }},
      {"split",
       {x},
       [](X v) {
         const Values p = split(v[0], {6, 6, 6, 1}, 2);
         return p[0] * p[1] + p[2] * p[3];
       }},
      {"reverse", {x}, [](X v) { return reverse(v[0], {0, 2}); }},
      {"concat", {x, normal({5, 2, 19})}, [](X v) { return concat({v[0], v[1], v[0]}, 1); }},
      {"tile", {normal({3, 5})}, [](X v) { return tile(v[0], {2, 3}); }},
      {"pad_constant", {x}, padded(PadMode::Constant)},
      {"pad_edge", {x}, padded(PadMode::Edge)},
      {"pad_reflect", {x}, padded(PadMode::Reflect)},
      {"pad_wrap", {x}, padded(PadMode::Wrap)},
      {"pad_crop", {x}, [](X v) { return pad(v[0], {-1, 2, -3}, {0, -4, 1}); }},
      {"gather_rows", {table, integers({3, 7}, -11, 11)}, [](X v) { return gather(v[0], v[1]); }},
      {"gather_columns", {table, integers({23}, 0, 19, DType::I32)}, [](X v) { return gather(v[0], v[1], 1); }},
      {"gather_along", {x, integers({5, 9, 19}, -7, 7)}, [](X v) { return gather_along(v[0], v[1], 1); }},
      {"scatter_replace", scattered, scatter(ScatterMode::Replace)},
      {"scatter_add", scattered, scatter(ScatterMode::Add)},
      {"scatter_i32", {scattered[0], integers({7, 5}, -9, 9, DType::I32), scattered[2]}, scatter(ScatterMode::Add)},
      {"scatter_mul", scattered, scatter(ScatterMode::Mul)},
      {"scatter_max", scattered, scatter(ScatterMode::Max)},
      {"scatter_min", scattered, scatter(ScatterMode::Min)},
      {"one_hot", {integers({3, 7}, 0, 5), normal({5})}, [](X v) { return one_hot(v[0], 5, v[1].dtype()) * v[1]; }},
      {"resize_linear", {normal({2, 3, 5, 7})}, [](X v) { return resize(v[0], {11, 4}); }},
      {"resize_nearest", {normal({2, 3, 5, 7})}, [](X v) { return resize(v[0], {11, 4}, {ResizeMode::Nearest}); }},
  };
}

Cases products() {
  const auto product = [](X v) { return matmul(v[0], v[1]); };
  const auto convolved = [](const ConvOptions& options) { return [=](X v) { return conv(v[0], v[1], options); }; };
  const ConvOptions strided{.stride = {2, 1}, .padding = {1, 0, 2, 1}, .dilation = {1, 2}};
  const Data image = normal({2, 5, 9, 11}), filters = normal({7, 5, 3, 2}), response = normal({2, 7, 5, 10});
  return {
      {"matmul", {normal({13, 37}), normal({37, 19})}, product},
      {"matmul_shared", {normal({3, 7, 21}), normal({21, 67})}, product},
      {"matmul_broadcast", {normal({3, 1, 7, 5}), normal({2, 5, 19})}, product},
      {"matmul_vector", {normal({37}), normal({3, 37, 5})}, product},
      {"matmul_deep", {between({3, 701}, -0.3, 0.3), normal({701, 5})}, product},
      {"matmul_integer", {integers({5, 7}, -9, 9, DType::I32), integers({7, 3}, -9, 9, DType::I32)}, product},
      {"matmul_empty", {normal({3, 0}), normal({0, 5}), normal({5})}, [](X v) { return matmul(v[0], v[1]) + v[2]; }},
      {"matmul_transposed",
       {normal({21, 13}), normal({19, 21})},
       [](X v) { return matmul(transpose(v[0]), transpose(v[1])); }},
      {"matmul_epilogue",
       {normal({13, 21}), normal({21, 37}), normal({37}), normal({13, 37})},
       [](X v) { return gelu(matmul(v[0], v[1]) + v[2]) + v[3]; }},
      {"conv_3x3", {normal({2, 17, 9, 11}), between({19, 17, 3, 3}, -0.2, 0.2)}, convolved({.padding = {1}})},
      {"conv_1x1", {normal({2, 19, 5, 7}), normal({21, 19, 1, 1})}, convolved({})},
      {"conv_strided", {image, filters}, convolved(strided)},
      {"conv_first_layer", {normal({1, 3, 15, 13}), normal({9, 3, 7, 7})}, convolved({.stride = {2}, .padding = {3}})},
      {"conv_wide_padding", {normal({1, 2, 3, 5}), normal({3, 2, 2, 2})}, convolved({.padding = {3}})},
      {"conv_grouped", {normal({2, 6, 7, 5}), normal({9, 2, 3, 3})}, convolved({.padding = {1}, .groups = 3})},
      {"conv_depthwise",
       {normal({2, 19, 9, 7}), normal({19, 1, 3, 3})},
       convolved({.stride = {2}, .padding = {1}, .groups = 19})},
      {"conv_depthwise_multiplied", {image, normal({10, 1, 3, 3})}, convolved({.groups = 5})},
      {"conv_1d", {normal({3, 5, 23}), normal({7, 5, 4})}, convolved({.stride = {3}, .padding = {2}})},
      {"conv_3d", {normal({2, 3, 5, 4, 7}), normal({5, 3, 2, 3, 3})}, convolved({.stride = {1, 2, 2}, .padding = {1}})},
      {"conv_epilogue",
       {image, normal({5, 5, 3, 3}), normal({5})},
       [](X v) { return relu(conv2d(v[0], v[1], v[2], {.padding = {1}}) + v[0]); }},
      {"conv_transpose",
       {normal({2, 6, 5, 7}), normal({6, 2, 3, 3})},
       [](X v) {
         return conv_transpose(v[0], v[1], {.stride = {2}, .padding = {1}, .output_padding = {1, 0}, .groups = 2});
       }},
      {"conv_backward",
       {image, filters, response},
       [=](X v) {
         return joined(
             {conv2d_backward_input(v[0], v[1], v[2], strided), conv2d_backward_weight(v[0], v[1], v[2], strided)});
       }},
  };
}

Cases pools_and_norms() {
  const Data image = normal({2, 6, 9, 11}), channels = normal({6}), rows = normal({3, 5, 37}), row = normal({37});
  const PoolOptions overlapping{.window = {3}, .stride = {2}, .padding = {1}};
  const Data labels = integers({3, 5}, 0, 37), modulation = normal({3, 1, 37});
  const auto ignoring = [](const Value& given) { return where(given < 9, -100, given); };
  return {
      {"maxpool", {normal({2, 19, 9, 11})}, [=](X v) { return maxpool2d(v[0], overlapping); }},
      {"maxpool_ceil",
       {image},
       [](X v) { return maxpool(v[0], {.window = {2}, .dilation = {1, 2}, .ceil_mode = true}); }},
      {"maxpool_3d", {normal({1, 3, 5, 4, 7})}, [](X v) { return maxpool(v[0], {.window = {2, 2, 3}}); }},
      {"maxpool_backward",
       {image, normal({2, 6, 5, 6})},
       [=](X v) { return maxpool2d_backward(v[0], v[1], overlapping) + v[0]; }},
      {"avgpool", {image}, [=](X v) { return avgpool2d(v[0], overlapping); }},
      {"avgpool_counting_padding",
       {normal({2, 3, 13})},
       [](X v) { return avgpool(v[0], {.window = {4}, .stride = {3}, .padding = {2}, .count_padding = true}); }},
      {"softmax", {rows}, [](X v) { return softmax(v[0]); }},
      {"softmax_inner", {rows}, [](X v) { return softmax(v[0], 1); }},
      {"log_softmax", {rows}, [](X v) { return log_softmax(v[0]); }},
      {"cross_entropy", {rows, labels}, [=](X v) { return softmax_cross_entropy_with_logits(v[0], ignoring(v[1])); }},
      {"cross_entropy_backward",
       {rows, labels, normal({3, 5})},
       [=](X v) { return softmax_cross_entropy_backward(v[0], ignoring(v[1]), v[2]); }},
      {"layer_norm", {rows, row, row}, [](X v) { return layer_norm(v[0], v[1], v[2]); }},
      {"layer_norm_plain", {rows}, [](X v) { return layer_norm(v[0], {}, {}, {.axis = 1}); }},
      {"layer_norm_backward",
       {rows, row, rows},
       [](X v) {
         return joined({layer_norm_backward_input(v[0], v[1], v[2]), layer_norm_backward_gamma(v[0], v[1], v[2]),
                        layer_norm_backward_beta(v[0], v[1], v[2])});
       }},
      {"rms_norm",
       {rows, row, row},
       [](X v) { return rms_norm(v[0], v[1]) + rms_norm(v[0], v[1], v[2], {.eps = 0.1}); }},
      {"rms_norm_backward",
       {rows, row, rows},
       [](X v) {
         return joined({rms_norm_backward_input(v[0], v[1], v[2]), rms_norm_backward_gamma(v[0], v[1], v[2]),
                        rms_norm_backward_beta(v[0], v[1], v[2])});
       }},
      {"group_norm", {image, channels, channels}, [](X v) { return group_norm(v[0], v[1], v[2], {.groups = 3}); }},
      {"group_norm_backward",
       {image, channels, image},
       [](X v) {
         return joined({group_norm_backward_input(v[0], v[1], v[2], {3}),
                        group_norm_backward_gamma(v[0], v[1], v[2], {3}),
                        group_norm_backward_beta(v[0], v[1], v[2], {3})});
       }},
      {"batch_norm",
       {image, channels, channels, channels, positive({6})},
       [](X v) { return batch_norm(v[0], v[1], v[2], v[3], v[4]); }},
      {"batch_norm_training", {image, channels, channels}, [](X v) { return batch_norm_training(v[0], v[1], v[2]).y; }},
      {"batch_norm_statistics",
       {normal({13, 6}), channels, channels},
       [](X v) {
         const auto [y, mean, variance] = batch_norm_training(v[0], v[1], v[2]);
         return joined({y, mean, variance});
       }},
      {"ada_layer_norm", {rows, modulation, modulation}, [](X v) { return ada_layer_norm(v[0], v[1], v[2]); }},
      {"ada_rms_norm",
       {rows, modulation, row},
       [](X v) { return ada_layer_norm(v[0], v[1], v[2], {AdaNormKind::RmsNorm}); }},
      {"ada_layer_norm_backward",
       {rows, modulation, rows},
       [](X v) { return ada_layer_norm_backward_packed(v[0], v[1], v[1], v[2]); }},
  };
}

Cases attentions() {
  const auto attend = [](AttentionLayout layout, const AttentionOptions& options) {
    return [=](X v) { return attention(v[0], v[1], v[2], layout, options); };
  };
  const Data q = normal({2, 7, 3, 5}), k = normal({2, 11, 3, 5}), long_row = normal({1, 1, 131, 9});
  return {
      {"attention", {normal({2, 3, 7, 19}), normal({2, 3, 11, 19}), normal({2, 3, 11, 5})}, attend(BHSD, {})},
      {"attention_causal", {q, k, k}, attend(BSHD, {.scale = 0.7, .causal = true})},
      {"attention_top_left", {q, k, k}, [](X v) { return attention(v[0], v[1], v[2], BSHD, MaskKind::CausalTopLeft); }},
      {"attention_fewer_keys", {k, q, q}, attend(BSHD, {.causal = true})},
      {"attention_long_window", {long_row, long_row, long_row}, attend(BHSD, {.causal = true, .window = 37})},
      {"attention_both_sides", {k, k, k}, attend(BSHD, {.window = 3})},
      {"attention_grouped", {normal({2, 7, 6, 5}), k, k}, attend(BSHD, {})},
      {"attention_masked",
       {q, k, k, flags({2, 1, 7, 11}), flags({7, 1})},
       [](X v) { return attention(v[0], v[1], v[2], BSHD, {.mask = v[3] & v[4]}); }},
      {"attention_bias",
       {q, k, k, normal({3, 1, 11})},
       [](X v) { return attention(v[0], v[1], v[2], BSHD, {.bias = v[3]}); }},
      {"attention_dropout",
       {q, k, k, key()},
       [](X v) { return attention(v[0], v[1], v[2], BSHD, {.dropout = 0.25, .dropout_key = v[3]}); }},
      {"attention_packed",
       {normal({2, 7, 3, 15})},
       [](X v) {
         const Values p = split(v[0], {5, 5, 5}, 3);
         return attention(p[0], p[1], p[2], BSHD, MaskKind::Causal);
       }},
      {"attention_backward",
       {q, k, k, normal({2, 1, 7, 11}), q},
       [](X v) {
         const auto [dq, dk, dv, dbias] =
             attention_backward(v[0], v[1], v[2], v[4], BSHD, {.causal = true, .bias = v[3]});
         return joined({dq, dk, dv, dbias});
       }},
      {"rotary",
       {normal({2, 3, 7, 10}), normal({7, 5}), normal({7, 5})},
       [](X v) { return rotary_embedding(v[0], v[1], v[2]); }},
      {"rotary_interleaved",
       {normal({2, 3, 7, 10}), normal({7, 5}), normal({7, 5})},
       [](X v) { return rotary_embedding(v[0], v[1], v[2], {.interleaved = true}); }},
  };
}

Cases recurrent_layers() {
  const auto weights = [](const Shape& shape) { return between(shape, -0.5, 0.5); };
  const auto all = [](const RecurrentOutputs& outputs) { return joined({outputs.y, outputs.hidden, outputs.cell}); };
  return {
      {"lstm",
       {normal({4, 3, 5}), weights({44, 5}), weights({44, 11}), normal({44}), normal({1, 3, 11})},
       [=](X v) { return all(lstm(v[0], {v[1], v[2], v[3], v[3]}, {.hidden = tanh(v[4]), .cell = v[4]})); }},
      {"gru_both_ways_with_lengths",
       {normal({4, 5, 3}), weights({27, 3}), weights({27, 9}), normal({27}), normal({2, 5, 9}), integers({5}, 0, 5)},
       [=](X v) {
         const RecurrentOptions options{.reverse_weights = {v[1], -v[2]}, .hidden = v[4], .lengths = v[5]};
         return all(gru(v[0], {v[1], v[2], -v[3], v[3]}, options));
       }},
      {"rnn_batch_first",
       {normal({2, 5, 3}), weights({7, 3}), weights({7, 7})},
       [=](X v) { return all(rnn(v[0], {v[1], v[2]}, {.batch_first = true})); }},
      {"rnn_relu_reversed",
       {normal({3, 1, 1, 7}), weights({1, 7, 7})},
       [](X v) {
         return recurrent({.inputs = v[0], .weights = v[1], .initial = {Value()}}, {RecurrentCell::Relu, true}).hidden;
       }},
  };
}

Cases loops() {
  const auto recurrence = [](const ScanOptions& options) {
    return [=](X v) {
      const auto step = [&](const Value& h, const Value& x) {
        const Value next = tanh(matmul(h, v[2]) * 0.3 + x);
        return std::pair(next, next * h);
      };
      const auto [last, ys] = scan(step, v[1], v[0], options);
      return joined({last, ys});
    };
  };
  const std::vector<Data> layer{normal({5, 2, 7}), normal({2, 7}), normal({7, 7})};
  return {
      {"scan", layer, recurrence({})},
      {"scan_reversed_with_checkpoints", layer, recurrence({.reverse = true, .checkpoint_every = 2})},
      {"while_loop",
       {between({}, 0.5, 6), normal({7})},
       [](X v) {
         const auto halve = [&](X carry) { return Values{carry[0] * 0.5, sin(carry[1]) + carry[0] * v[1]}; };
         return joined(while_loop([](X carry) { return carry[0] > 0.25; }, halve, v, {.max_steps = 6}));
       }},
      {"cond",
       {normal({}), normal({7})},
       [](X v) {
         const auto root = [](const Value& a, const Value& b) { return sqrt(a) * sin(b); };
         const auto product = [](const Value& a, const Value& b) { return a * b * b; };
         return cond(v[0] > 0, root, product, v[0], v[1]) + cond(v[0] < 0, root, product, -v[0], v[1]);
       }},
  };
}

Cases generation() {
  const auto step = [](const CachedAttentionAttributes& options) {
    return [=](X v) {
      CachedAttentionOperands operands{v[0], v[1], v[2], v[3], v[4], v[5]};
      if (v.size() > kSines) std::tie(operands.cos, operands.sin) = std::pair(v[kCosines], v[kSines]);
      if (v.size() == kCacheBias + 1) operands.bias = v[kCacheBias];
      const auto [cache, y] = cached_attention(operands, options);
      return joined({cache, y});
    };
  };
  const auto lengths = [](double low, double high) { return integers({3}, low, high, DType::I32); };
  const Data cache = normal({3, 2, 2, 19, 10}), token = normal({3, 1, 2, 10}), prompt = normal({3, 7, 2, 10});
  const auto setting = [](double low, double high) { return between({23, 1}, low, high); };
  return {
      {"cached_attention_token",
       {cache, normal({3, 1, 6, 10}), token, token, lengths(0, 19), lengths(1, 2), normal({3, 1, 5}),
        normal({3, 1, 5})},
       step({.scale = 0.3})},
      {"cached_attention_prompt",
       {cache, normal({3, 7, 6, 10}), prompt, prompt, lengths(0, 17), lengths(3, 8), normal({3, 7, 3}),
        normal({3, 7, 3})},
       step({.scale = 0.3, .window = 5, .interleaved = true})},
      {"cached_attention_biased",
       {cache, normal({3, 7, 4, 10}), prompt, prompt, lengths(0, 17), lengths(3, 8), normal({3, 7, 4, 21})},
       step({.scale = 0.3, .window = 9})},
      {"cached_attention_capped",
       {cache, prompt, prompt, prompt, lengths(-2, 12), lengths(4, 10)},
       step({.scale = 0.7, .cap = 1.5})},
      {"sample",
       {normal({23, 37}), setting(-0.3, 2), integers({23, 1}, -9, 30), setting(0.3, 1.3), setting(-0.2, 0.3),
        setting(0, 1)},
       [](X v) { return sample(v[0], concat({v[1], cast(v[2], v[1].dtype()), v[3], v[4], v[5]}, 1)); }},
  };
}

/// Tree t of nine asks whether feature t mod 5 is at most t / 4 - 1, and if not whether the next feature is above 0.
/// Its leaves are 3t to 3t + 2, and leaf l gives the weight l / 8 - 1 to target l mod `targets`.
Value nine_trees(const Value& x, int64_t targets) {
  Trees trees{.leaves = 27, .targets = targets};
  for (int64_t t = 0; t < 9; ++t) {
    trees.roots.push_back({2 * t, false});
    trees.branches.push_back({t % 5, Trees::Test::AtMost, double(t) / 4 - 1, false, {3 * t, true}, {2 * t + 1, false}});
    trees.branches.push_back({(t + 1) % 5, Trees::Test::Above, 0, false, {3 * t + 1, true}, {3 * t + 2, true}});
  }
  for (int64_t leaf = 0; leaf < trees.leaves; ++leaf)
    trees.votes.push_back({leaf, leaf % targets, double(leaf) / 8 - 1});
  return tree_ensemble(x, make_forest(trees, DType::F32));
}

Cases tree_ensembles() {
  return {{"tree_ensemble", {normal({19, 5})}, [](X v) { return nine_trees(v[0], 1); }, true},
          {"tree_ensemble_targets", {normal({19, 5})}, [](X v) { return nine_trees(v[0], 4); }, true}};
}

Data bytes(const Shape& shape) { return integers(shape, 0, 256, DType::U8); }
Data blocks(int64_t rows, int64_t depth, BlockFormat format) {
  const BlockLayout& layout = layout_of(format);
  return {{rows, depth / layout.weights * layout.bytes}, DType::U8, 0, 256, format};
}

/// Gives each f16 of random blocks the exponent that keeps its term of a weight below about 1.
void tame_scales(std::span<uint8_t> data, const BlockLayout& layout) {
  const int code_bits = layout.codebook == Codebook::None ? layout.codes.bits() : 8;
  const auto set_exponent = [](uint8_t& high_byte, int bits) { high_byte = (high_byte & 0x83) | (15 - bits) << 2; };
  for (size_t block = 0; block < data.size(); block += layout.bytes) {
    set_exponent(data[block + layout.scale_at + 1], code_bits + layout.group_scales.bits());
    if (layout.has_minimum()) set_exponent(data[block + layout.minimum_at + 1], 1 + layout.group_minimums.bits());
  }
}

Cases output_layers() {
  // x, the labels, any bias and the weights. The second result is the best class, which rounding could change.
  const auto losses = [](const LinearCrossEntropyAttributes& settings) {
    return [=](X v) {
      Values operands = v;
      operands[1] = where(v[1] < 9, -100, v[1]);
      return cast(emit_all(OpKind::LinearCrossEntropy, operands, make_attributes(settings))[0], v[0].dtype());
    };
  };
  const Data x = between({11, 32}, -0.5, 0.5), labels = integers({11}, 0, 37), w = normal({37, 32}),
             bias = normal({37});
  const auto stored_in = [](const Coding& coding) { return QuantizedAttributes{coding, 32, 32}; };
  return {
      {"linear_cross_entropy", {x, labels, w}, losses({.ignore_index = -100})},
      {"linear_cross_entropy_capped",
       {x, labels, bias, w},
       losses({.ignore_index = -100, .smoothing = 0.125, .scale = 0.75, .cap = 3, .has_bias = true})},
      {"linear_cross_entropy_q4_0",
       {x, labels, blocks(37, 32, BlockFormat::Q4_0)},
       losses({.ignore_index = -100, .quantized = stored_in(BlockFormat::Q4_0)})},
      {"linear_cross_entropy_4_bits",
       {x, labels, bias, bytes({37, 16}), between({37, 1}, -0.1, 0.1)},
       losses({.ignore_index = -100, .has_bias = true, .quantized = stored_in(GroupCoding{.zero = 8})})},
  };
}

Cases quantized_weights() {
  using enum BlockFormat;
  // The stored operands come last. No product rounds x, unless that changes nothing.
  const auto matrix = [](X v, const Coding& coding, int64_t depth, int activation_bits = 32) {
    return QuantizedMatrix{{v.begin() + 1, v.end()}, {coding, depth, activation_bits}};
  };
  const auto product = [=](const Coding& coding) {
    return [=](X v) { return quantized_matmul(v[0], matrix(v, coding, v[0].shape()[-1])); };
  };
  const auto product_of_signs = [=](const Coding& coding, int activation_bits) {
    return
        [=](X v) { return quantized_matmul(sign(round(v[0])), matrix(v, coding, v[0].shape()[-1], activation_bits)); };
  };
  const auto scales = [](const Shape& shape) { return between(shape, -0.1, 0.1); };
  std::vector<Data> every_format{normal({3, 256})};
  for (const BlockLayout& layout : block_layouts()) every_format.push_back(blocks(3, 256, layout.format));
  return {
      {"dequantize", every_format,
       [](X v) {
         Values parts;
         for (const BlockLayout& layout : block_layouts())
           parts.push_back(dequantize(v[parts.size() + 1], layout.format, v[0].dtype()));
         return stack(parts) * v[0];
       }},
      {"quantized_matmul_q4_0", {normal({96}), blocks(37, 96, Q4_0)}, product(Q4_0)},
      {"quantized_matmul_q6_k", {normal({3, 7, 512}), blocks(19, 512, Q6_K)}, product(Q6_K)},
      {"quantized_matmul_q4_k_rounded", {normal({2, 512}), blocks(19, 512, Q4_K)}, product_of_signs(Q4_K, 8), true},
      {"quantized_matmul_q8_0_rounded", {normal({21, 96}), blocks(37, 96, Q8_0)}, product_of_signs(Q8_0, 8), true},
      {"quantized_matmul_4_bits", {normal({3, 96}), bytes({19, 48}), scales({19, 3})}, product(GroupCoding{.zero = 8})},
      {"quantized_matmul_4_bits_rounded",
       {normal({3, 150}), bytes({19, 96}), scales({19, 3}), integers({19, 3}, 0, 16, DType::U8)},
       product_of_signs(GroupCoding{.group = 64}, 16),
       true},
      {"quantized_matmul_8_bits",
       {normal({21, 37}), bytes({19, 48}), between({19, 3}, -0.01, 0.01), bytes({19, 3})},
       product(GroupCoding{.bits = 8, .group = 16})},
      {"quantized_matmul_2_bits",
       {normal({3, 70}), bytes({19, 24}), scales({19, 3}), between({19, 3}, 0, 3)},
       product(GroupCoding{.bits = 2})},
      {"quantized_matmul_nf4",
       {normal({3, 128}), bytes({19, 64}), positive({19, 2})},
       product(GroupCoding{.group = 64, .highest_first = true, .zero = 0, .codebook = Codebook::Nf4})},
      {"quantized_gather_q5_0",
       {integers({2, 5}, -19, 19), blocks(19, 96, Q5_0), normal({96})},
       [](X v) { return quantized_gather(v[1], v[0], Q5_0, v[2].dtype()) * v[2]; }},
      {"quantized_gather_signed",
       {integers({7}, 0, 19, DType::I32), bytes({19, 24}), scales({19, 3}), integers({19, 3}, -8, 8, DType::I8)},
       [=](X v) {
         return quantized_gather(matrix(v, GroupCoding{.group = 16, .is_signed = true}, 37), v[0], v[2].dtype());
       }},
  };
}

/// Scales are powers of two, so that every float type rounds to the same codes.
Cases integer_codes() {
  const auto u8 = [](const Shape& shape) { return integers(shape, 0, 256, DType::U8); };
  const auto i8 = [](const Shape& shape) { return integers(shape, -128, 128, DType::I8); };
  const auto product = [](X v) { return integer_matmul({v[0], v[2]}, {v[1], v[3]}); };
  const auto convolution = [](const WindowAttributes& window) {
    return [=](X v) { return integer_conv({v[0], v[2]}, {v[1], v[3]}, window); };
  };
  return {
      {"quantize",
       {between({3, 37}, -5, 5), i8({3, 1})},
       [](X v) { return quantize_linear(v[0], v[0].graph().full({}, 1.0 / 32, v[0].dtype()), v[1], {-100, 127}); }},
      {"dequantize_codes",
       {u8({3, 37}), between({37}, 0.01, 0.02), u8({3, 1})},
       [](X v) { return dequantize_linear({v[0], v[2]}, v[1]); }},
      {"dynamic_quantize",
       {between({3, 37}, -4, 8)},
       [](X v) {
         const Values results = quantize_dynamically(clip(v[0], -2, 191.0 / 32));
         return joined({results[0], results[1] * 64, results[2]});
       }},
      {"integer_matmul", {u8({2, 5, 301}), i8({301, 19}), u8({}), i8({19})}, product},
      {"integer_matmul_batched", {i8({3, 5, 37}), u8({3, 37, 7}), i8({}), u8({})}, product},
      {"integer_matmul_row_zeros", {u8({2, 5, 9}), u8({9, 7}), u8({5, 1}), u8({})}, product},
      {"integer_conv",
       {u8({2, 6, 9, 11}), i8({10, 3, 3, 2}), u8({}), i8({10, 1, 1, 1})},
       convolution({{3, 2}, {2, 1}, {1, 2}, {1, 0}, {2, 1}, 2})},
      {"integer_conv_depthwise",
       {i8({1, 19, 7, 9}), u8({19, 1, 3, 3}), i8({}), u8({})},
       convolution({{3, 3}, {1, 1}, {1, 1}, {1, 1}, {1, 1}, 19})},
      {"straight_through",
       {normal({3, 37})},
       [](X v) { return straight_through(stop_gradient(sin(v[0])), sin(v[0])); }},
  };
}

DType type_of(const Data& data, DType floats) { return data.dtype == DType::F32 ? floats : data.dtype; }

}  // namespace

Graph Case::graph(DType floats) const {
  Graph graph(name);
  Values inputs;
  for (const Data& data : operands)
    inputs.push_back(graph.input(std::to_string(inputs.size()), data.shape, type_of(data, floats)));
  graph.set_outputs({build(inputs)});
  return graph;
}

Feeds Case::feeds(DType floats, uint64_t seed) const {
  Feeds feeds;
  for (const Data& data : operands) {
    const Tensor numbers = Tensor::normal(data.shape, seed * 16 + feeds.size(), 1, DType::F64);
    for (double& number : numbers.mutable_data<double>()) {
      if (data.low < data.high) number = data.low + (data.high - data.low) * std::erfc(number / std::sqrt(2)) / 2;
      if (!is_float(data.dtype)) number = std::floor(number);
    }
    const Tensor tensor = numbers.cast(type_of(data, floats));
    if (data.format) tame_scales(tensor.mutable_data<uint8_t>(), layout_of(*data.format));
    feeds.push_back({std::to_string(feeds.size()), tensor});
  }
  return feeds;
}

Names Case::differentiable() const {
  Names names;
  const Graph built = graph();
  if (is_flat || !is_float(built.type(built.outputs()[0].id).dtype)) return names;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (is_float(operands[i].dtype)) names.emplace_back(std::to_string(i));
  }
  return names;
}

const std::vector<Case>& table() {
  static const Cases all = [] {
    Cases cases;
    add_activations(cases);
    for (const Cases& family :
         {elementwise(), reductions(), movement(), products(), pools_and_norms(), attentions(), recurrent_layers(),
          loops(), generation(), tree_ensembles(), integer_codes(), quantized_weights(), output_layers()}) {
      cases.insert(cases.end(), family.begin(), family.end());
    }
    return cases;
  }();
  return all;
}

}  // namespace cotan::conformance
