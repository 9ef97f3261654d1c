// Rows for elementwise ops, reductions, shapes, indexing and loops.
#include <cmath>

#include "conformance/rows.h"
#include "cotan/loops.h"
#include "cotan/transforms.h"
#include "ops/all_reduce.h"
#include "ops/building.h"
#include "ops/suppression.h"

namespace cotan::conformance {
namespace {

Cases activations() {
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
  Cases cases;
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
  return cases;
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

}  // namespace

Cases array_rows() { return chained({activations(), elementwise(), reductions(), movement(), loops()}); }

}  // namespace cotan::conformance
