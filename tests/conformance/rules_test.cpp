// The rules at the edges, with their right values written out: kinks, NaN, overflow, masks, indices and integers.
#include <cmath>

#include "support/testing.h"

namespace cotan {
namespace {

using namespace cotan::testing;
using Numbers = std::vector<double>;
using Function = std::function<Value(const Value&)>;

constexpr double kNan = NAN, kInfinity = HUGE_VAL, kLowest = -3.4028234663852886e38;

Tensor tensor(const Numbers& values, DType dtype = DType::F32) {
  return Tensor(values, {std::ssize(values)}).cast(dtype);
}

Graph applied(const Function& function, const Tensor& x, bool is_constant = false) {
  Graph graph;
  graph.set_outputs({function(is_constant ? graph.constant(x) : graph.input("x", x.shape(), x.dtype()))});
  return graph;
}

/// Computed at run time, and folded when compiling.
void expect_values(const Function& function, const Tensor& x, const Numbers& expected, double tolerance = 0) {
  for_each_device([&](Device device) {
    if (device == Device::Ane && !supports_graph(device, applied(function, x))) return;  // bf16, or a wide i64
    EXPECT_TRUE(holds(run(device, applied(function, x), {{"x", x}})[0], expected, tolerance));
    EXPECT_TRUE(holds(run(device, applied(function, x, true))[0], expected, tolerance)) << "when folded";
  });
}

void expect_gradient(const Function& function, const Tensor& x, const Numbers& expected, double tolerance = 0) {
  const Graph gradient = grad_with_loss(applied(function, x), {"x"});
  for_each_device([&](Device device) {
    EXPECT_TRUE(holds(run(device, gradient, {{"x", x}})[1], expected, tolerance));
    EXPECT_TRUE(holds(run(device, decompose_backward_ops_except(gradient), {{"x", x}})[1], expected, tolerance));
    Feeds feeds{{"x", x}, {"tangent.x", Tensor::full(x.shape(), 1, x.dtype())}};
    const Graph total = applied([&](const Value& input) { return sum(function(input)); }, x);
    double expected_total = 0;
    for (const double slope : expected) expected_total += slope;
    EXPECT_TRUE(holds(run(device, jvp(total, {"x"}), feeds)[1], {expected_total}, tolerance * expected.size()))
        << "forward";
  });
}

void expect_refused_when_run(const Function& function, const Tensor& x, std::string_view words) {
  for_each_device([&](Device device) {
    const auto read = [&] { run(device, applied(function, x), {{"x", x}})[0].to_vector<double>(); };
    if (device == Device::Ane) {
      EXPECT_THROW(read(), Error);  // in Core ML's own words
    } else {
      EXPECT_TRUE(fails_with(words, read));
    }
  });
}

TEST(Rules, KinksHaveADerivativeOfZero) {
  expect_gradient(relu, tensor({-1, 0, 2}), {0, 0, 1});
  expect_gradient([](const Value& x) { return abs(x); }, tensor({-1, 0, 2}), {-1, 0, 1});
  expect_gradient([](const Value& x) { return sqrt(x); }, tensor({0, 4}), {0, 0.25}, 1e-7);
  expect_gradient([](const Value& x) { return clip(x, 0, 6); }, tensor({0, 3, 6}), {0, 1, 0});
}

TEST(Rules, TiesShareTheGradient) {
  expect_gradient([](const Value& x) { return reduce_max(x); }, tensor({3, 1, 3, 3, 3}), {0.25, 0, 0.25, 0.25, 0.25});
  expect_gradient([](const Value& x) { return minimum(x, 1); }, tensor({0, 1, 2}), {1, 0.5, 0});
}

TEST(Rules, ProductsAndPowersHaveGradientsAtZeroAndBelow) {
  expect_gradient([](const Value& x) { return prod(x); }, tensor({2, 0, 3}), {0, 6, 0});
  expect_gradient([](const Value& x) { return pow(x, 4); }, tensor({-2, 0}), {-32, 0}, 1e-5);
  expect_gradient([](const Value& x) { return pow(x, 0); }, tensor({0, 2}), {0, 0});
  expect_values([](const Value& x) { return pow(x, 5); }, tensor({-2, 0}), {-32, 0}, 1e-5);
}

TEST(Rules, NanIsPassedOn) {
  const Tensor x = tensor({-1, kNan, 2});
  expect_values(relu, x, {0, kNan, 2});
  expect_values([](const Value& v) { return clip(v, 0, 1); }, x, {0, kNan, 1});
  expect_values([](const Value& v) { return concat({maximum(v, 0), minimum(0, v)}); }, x, {0, kNan, 2, -1, kNan, 0});
  expect_values([](const Value& v) { return stack({reduce_max(v), reduce_min(v)}); }, x, {kNan, kNan});
  expect_values([](const Value& v) { return stack({argmax(v), argmin(v)}); }, x, {1, 1});
  expect_values([](const Value& v) { return sort(v); }, x, {-1, 2, kNan});
  expect_values([](const Value& v) { return maxpool(reshape(v, {1, 1, 3}), {.window = {3}}); }, x, {kNan});
  expect_values([](const Value& v) { return v * 0; }, x, {0, kNan, 0});
  expect_values([](const Value& v) { return relu(matmul(reshape(v, {3, 1}), v.graph().full({1, 1}, 1))); }, x,
                {0, kNan, 2});
}

TEST(Rules, NoActivationOverflowsOnTheWayToAFiniteResult) {
  constexpr double kHuge = 0x1p126;
  const Tensor x = tensor({-kHuge, -1000, 1000, kHuge});
  for (const auto function : {gelu, gelu_tanh, silu, softplus, mish, hard_swish}) {
    expect_values(function, x, {0, 0, 1000, kHuge}, 1e-30);
    expect_gradient(function, x, {0, 0, 1, 1}, 1e-6);
  }
  expect_values(log_sigmoid, x, {-kHuge, -1000, 0, 0}, 1e-30);
  expect_values(sigmoid, x, {0, 0, 1, 1}, 1e-30);
  expect_values([](const Value& v) { return tanh(v); }, x, {-1, -1, 1, 1}, 1e-7);
  expect_values(softsign, x, {-1, -0.999001, 0.999001, 1}, 1e-6);
  expect_gradient([](const Value& v) { return elu(v); }, x, {0, 0, 1, 1}, 1e-30);
  expect_values([](const Value& v) { return softmax(v); }, x, {0, 0, 0, 1}, 1e-30);
}

TEST(Rules, TheFirstMaximumWinsAndPaddingNever) {
  const auto pooled = [](const Value& x) {
    return maxpool(reshape(x, {1, 1, -1}), {.window = {3}, .stride = {1}, .padding = {1}});
  };
  expect_gradient(pooled, tensor({5, 5, 5, 5}), {2, 1, 1, 0});
  expect_values(pooled, tensor({-3, -4, -9, -2}), {-3, -3, -2, -2});
  expect_gradient(pooled, tensor({-kInfinity, -kInfinity}), {2, 0});
}

TEST(Rules, NormsSurviveALargeMean) {
  const Tensor x = tensor({1e6 + 0.0625, 1e6 + 0.125, 1e6 + 0.3125});
  const Numbers normalized{-5 / std::sqrt(26.0), -2 / std::sqrt(26.0), 7 / std::sqrt(26.0)};
  expect_values([](const Value& v) { return layer_norm(v, {}, {}, {.eps = 0}); }, x, normalized, 1e-5);
  expect_values([](const Value& v) { return group_norm(reshape(v, {1, 3}), {}, {}, {.eps = 0}); }, x, normalized, 1e-5);
}

TEST(Rules, HalfTypesKeepTheirSumsInF32) {
  const Tensor many = Tensor::full({70000}, 1, DType::F16);
  expect_values([](const Value& x) { return mean(x); }, many, {1});
  expect_values([](const Value& x) { return sum(cast(softmax(x), DType::F32)); }, many, {1}, 3e-3);
}

/// Attention over three values, with zero scores but for the options.
Function attending(const std::function<AttentionOptions(Graph&)>& options, int64_t queries = 3) {
  return [=](const Value& v) {
    Graph& g = v.graph();
    return attention(g.full({1, 1, queries, 2}, 1), g.full({1, 1, 3, 2}, 0), reshape(v, {1, 1, 3, 1}),
                     AttentionLayout::BHSD, options(g));
  };
}

TEST(Rules, CausalAlignsTheLastQueryWithTheLastKeyUnlessTold) {
  const Tensor v = tensor({3, 9, 30});
  expect_values(attending([](Graph&) { return AttentionOptions{.causal = true}; }, 2), v, {6, 14}, 1e-5);
  expect_values(attending([](Graph&) { return AttentionOptions{.causal = true, .query_offset = 0}; }, 2), v, {3, 6},
                1e-5);
  expect_values(attending([](Graph&) { return AttentionOptions{.causal = true, .window = 2}; }), v, {3, 6, 19.5}, 1e-5);
}

TEST(Rules, OnlyFalseAndMinusInfinityHideAKey) {
  const auto biased = [](double first_row) {
    return attending(
        [=](Graph& g) { return AttentionOptions{.bias = g.constant(tensor({first_row, 0, 0}).reshape({3, 1}))}; });
  };
  const auto masked = attending(
      [](Graph& g) { return AttentionOptions{.mask = g.constant(tensor({0, 1, 1}, DType::Bool).reshape({3, 1}))}; });
  const Tensor v = tensor({3, 9, 30});
  for (const Function& hidden : {biased(-kInfinity), masked}) {
    expect_values(hidden, v, {0, 14, 14}, 1e-5);
    expect_gradient(hidden, v, Numbers(3, 2.0 / 3), 1e-6);
  }
  expect_values(biased(kLowest), v, {14, 14, 14}, 1e-5);
  expect_gradient(biased(kLowest), v, {1, 1, 1}, 1e-6);
}

TEST(Rules, LabelsNeverWrap) {
  const Function loss = [](const Value& labels) {
    return softmax_cross_entropy_with_logits(labels.graph().full({labels.shape()[0], 4}, 1e8), labels);
  };
  const Function backward = [](const Value& labels) {
    return softmax_cross_entropy_backward(labels.graph().full({1, 4}, 1e8), labels, labels.graph().full({1}, 1));
  };
  expect_values(loss, tensor({3, -100}, DType::I32), {std::log(4), 0}, 1e-6);
  expect_values(backward, tensor({1}), {0.25, -0.75, 0.25, 0.25}, 1e-6);
  expect_values(backward, tensor({-100}), {0, 0, 0, 0});
  for (const double label : {-1.0, 4.0, 1.5, kNan}) {
    expect_refused_when_run(loss, tensor({label}), "softmax_cross_entropy");
    expect_refused_when_run(backward, tensor({label}), "softmax_cross_entropy");
  }
}

TEST(Rules, IndicesCountFromTheEndAndAreChecked) {
  const Function lookup = [](const Value& indices) {
    const NameScope scope(indices.graph(), "embedding");
    return gather(indices.graph().constant(tensor({10, 20, 30})), indices);
  };
  const Function write = [](const Value& indices) {
    Graph& g = indices.graph();
    return scatter_along(g.full({3}, 0), indices, g.iota(indices.shape(), 0, DType::F32) + 1, 0);
  };
  expect_values(lookup, tensor({-1, 0, -3}, DType::I8), {30, 10, 10});
  expect_values(write, tensor({-1, 0, 2}, DType::I64), {2, 0, 3});
  for (const double index : {3.0, -4.0, 0x1p32}) {
    expect_refused_when_run(lookup, tensor({0, index}, DType::I64), "gather (node \"embedding\")");
    expect_refused_when_run(write, tensor({0, index}, DType::I64), "scatter");
  }
  expect_refused_when_run(lookup, Tensor::full({2}, UINT64_MAX, DType::U64), "out of range");
}

TEST(Rules, IntegersStayIntegers) {
  expect_values([](const Value& x) { return x + ((int64_t{1} << 60) + 1) - (int64_t{1} << 60); },
                tensor({0, 5}, DType::I64), {1, 6});
  expect_values([](const Value& x) { return concat({x / 2, fmod(x, 2), remainder(x, 2)}); },
                tensor({-7, 7}, DType::I32), {-3, 3, -1, 1, 1, 1});
  expect_values([](const Value& x) { return concat({x / (x * 0), x / -1}); }, tensor({INT32_MIN, 7}, DType::I32),
                {0, 0, INT32_MIN, -7});
  expect_values([](const Value& x) { return x + 200; }, tensor({100, 55}, DType::U8), {44, 255});
  expect_values([](const Value& x) { return concat({x >> 40, x << 32}); }, tensor({-5, 5}, DType::I32), {-1, 0, 0, 0});
  expect_values([](const Value& x) { return mean(x); }, tensor({200, 250}, DType::U8), {225});
}

TEST(Rules, CastsTruncateSaturateAndAreNotSkipped) {
  const auto through = [](DType dtype) { return [=](const Value& x) { return cast(cast(x, dtype), DType::F32); }; };
  expect_values(through(DType::I8), tensor({-1.9, 1.9, 300, -300, kNan}), {-1, 1, 127, -128, 0});
  expect_values(through(DType::I32), tensor({3e9, -kInfinity}), {0x1p31, -0x1p31});
  expect_values(through(DType::Bool), tensor({0, 0.25, kNan}), {0, 1, 1});
  expect_values(through(DType::F16), tensor({2049, 2051, 65520, 0x1p-25, 0x3p-25}),
                {2048, 2052, kInfinity, 0, 0x1p-23});
  expect_values(through(DType::BF16), tensor({257, 259, kNan}), {256, 260, kNan});
  expect_values([](const Value& x) { return round(x); }, tensor({0.5, 1.5, -2.5}), {0, 2, -2});
}

TEST(Rules, EmptyTensorsAndEveryRankWork) {
  const Tensor empty = Tensor::zeros({0, 3});
  expect_values([](const Value& x) { return concat({sum(exp(x), {0}), prod(x, {0}), reduce_max(x, {0})}); }, empty,
                {0, 0, 0, 1, 1, 1, -kInfinity, -kInfinity, -kInfinity});
  expect_gradient([](const Value& x) { return softmax(layer_norm(x, {}, {})); }, empty, {});
  expect_values([](const Value& x) { return conv2d(reshape(x, {0, 1, 3, 1}), x.graph().full({2, 1, 1, 1}, 1)); }, empty,
                {});
  expect_gradient([](const Value& x) { return x * x; }, Tensor::full({}, 3), {6});
  expect_gradient([](const Value& x) { return transpose(x, {7, 6, 5, 4, 3, 2, 1, 0}) * x; },
                  tensor({1, 2}).reshape({2, 1, 1, 1, 1, 1, 1, 1}), {6, 6});
}

TEST(Rules, RandomNumbersHaveTheirDistributionsAndDependOnTheKey) {
  const Tensor key = tensor({0, 0}, DType::U32);
  const auto moments = [](const Value& x) { return stack({mean(x), mean(x * x)}); };
  expect_values([&](const Value& k) { return moments(random_uniform(k, {40000})); }, key, {0.5, 1.0 / 3}, 0.01);
  expect_values([&](const Value& k) { return moments(random_normal(k, {40000})); }, key, {0, 1}, 0.03);
  expect_values([&](const Value& k) { return moments(dropout(k.graph().full({40000}, 1), 0.2, k)); }, key, {1, 1.25},
                0.02);
  expect_values(
      [](const Value& k) {
        return mean(random_normal(fold_in(k, 1), {40000}) * random_normal(fold_in(k, 2), {40000}));
      },
      key, {0}, 0.03);
}

}  // namespace
}  // namespace cotan
