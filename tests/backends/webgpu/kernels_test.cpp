// The kernels at sizes and values that the conformance table does not reach.
#include <cmath>

#include "backends/webgpu/on_an_adapter.h"
#include "backends/webgpu/queue.h"
#include "ops/integer.h"
#include "support/random_graph.h"

namespace cotan::webgpu {
namespace {

using namespace cotan::testing;
using Numbers = std::vector<double>;

Tensor tensor(const Numbers& values, DType dtype = DType::F32) {
  return Tensor(values, {std::ssize(values)}).cast(dtype);
}

/// Relative to each value, or to `floor` if that is more. NaN and infinities must be the same.
void expect_like_reference(const Graph& graph, const Feeds& feeds, double tolerance, double floor = 1e-37) {
  const std::vector<Tensor> got = run(Device::Gpu, graph, feeds), wanted = run(Device::Reference, graph, feeds);
  for (size_t output = 0; output < got.size(); ++output) {
    const Numbers a = got[output].to_vector<double>(), b = wanted[output].to_vector<double>();
    for (size_t at = 0; at < a.size(); ++at) {
      const bool is_near =
          std::isfinite(b[at]) && std::abs(a[at] - b[at]) <= tolerance * std::max(std::abs(b[at]), floor);
      EXPECT_TRUE(is_near || a[at] == b[at] || (std::isnan(a[at]) && std::isnan(b[at])))
          << a[at] << " at " << at << " of output " << output << ", expected " << b[at];
    }
  }
}

const Numbers kEdges{0,  1e-20, -1e-6, 0.01, 0.29, -0.36,  0.5,      0.99,     1,         -1, 1.2,
                     -2, 3,     -7.5,  20,   1e4,  -3.1e9, 1.234e30, HUGE_VAL, -HUGE_VAL, NAN};

TEST_F(OnAnAdapter, FunctionsAreAccurateAndKeepNanAndInfinity) {
  const Tensor x = tensor(kEdges);
  const auto each_of = [&](const std::vector<Value (*)(const Value&)>& functions) {
    return graph_of([&](Graph& g) {
      const Value input = g.input("x", x.shape());
      Values results;
      for (const auto function : functions) results.push_back(function(input));
      return results;
    });
  };
  expect_like_reference(each_of({exp, expm1, log, log1p, sqrt, rsqrt, tanh, sigmoid, erf, atan, sign, floor, round}),
                        {{"x", x}}, 4e-6);
  expect_like_reference(each_of({sin, cos, tan}), {{"x", x}}, 2e-6);
}

TEST_F(OnAnAdapter, OpsOfTwoOperandsFollowTheirRulesAtEveryEdge) {
  const Tensor x = tensor(kEdges);
  const auto paired = [&](const std::function<Values(const Value&, const Value&)>& ops) {
    return graph_of([&](Graph& g) {
      const Value row = g.input("x", x.shape());
      return ops(unsqueeze(row, {1}), row);
    });
  };
  expect_like_reference(paired([](const Value& a, const Value& b) -> Values {
                          return {fmod(a, b), maximum(a, b), minimum(a, b), a < b, a <= b, equal(a, b)};
                        }),
                        {{"x", x}}, 0);
  expect_like_reference(paired([](const Value& a, const Value& b) -> Values { return {a / b, pow(a, b)}; }), {{"x", x}},
                        3e-5, 1e-32);
}

TEST_F(OnAnAdapter, EveryIntegerTypeWrapsAndConvertsAsOnTheHost) {
  using enum DType;
  const Tensor bits{{int64_t{0}, int64_t{1}, int64_t{-1}, int64_t{7}, int64_t{-128}, int64_t{200}, int64_t{-32768},
                     int64_t{INT32_MIN}, int64_t{3} << 40, INT64_MIN},
                    {10}};
  for (const DType dtype : {I8, U16, I64, U64}) {
    SCOPED_TRACE(to_string(dtype));
    const Graph graph = graph_of([&](Graph& g) -> Values {
      const Value b = g.input("x", {10}, dtype), a = unsqueeze(b, {1});
      return {a * b - a, a / b, fmod(a, b), a << b, a >> b, a < b, cast(b, I16), cast(b, U64), cast(b, Bool), ~b};
    });
    if (!supports_graph(Device::Gpu, graph)) continue;  // the limits' tests have the refusals
    const Feeds feeds{{"x", bits.cast(dtype)}};
    EXPECT_TRUE(close(run(Device::Gpu, graph, feeds), run(Device::Reference, graph, feeds)));
  }
}

TEST_F(OnAnAdapter, WidenedIntegersKeepTheirOrderWithConstants) {
  for (const DType from : {DType::I8, DType::I32, DType::U8}) {
    const Graph graph = graph_of([&](Graph& g) -> Values {
      const Value x = cast(g.input("x", {6}, from), DType::I64);
      return {(x < 0), (x >= 3), (x > -3), sign(x), abs(x), x / 2, remainder(x, 3)};
    });
    expect_like_reference(graph, {{"x", tensor({-100, -1, 0, 2, 5, 100}, DType::I32).cast(from)}}, 0);
  }
}

TEST_F(OnAnAdapter, EveryHalfValueSurvivesAndEveryTieRoundsToEven) {
  for (const DType dtype : {DType::F16, DType::BF16}) {
    const Tensor all = Tensor::empty({1 << 16}, dtype);
    for (int bits = 0; bits < 1 << 16; ++bits) static_cast<uint16_t*>(all.mutable_raw())[bits] = bits;
    const Graph graph = graph_of([&](Graph& g) -> Values {
      const Value wide = cast(g.input("x", all.shape(), dtype), DType::F32);
      const Value next = concat({slice(wide, 0, {.start = 1}), g.full({1}, 0)});
      return {wide, cast(wide + (next - wide) * 0.5, dtype)};
    });
    expect_like_reference(graph, {{"x", all}}, 1e-30, 1e-7);  // an adapter may flush what is subnormal in f32
  }
}

TEST_F(OnAnAdapter, ProductsAreRightInEveryTileAndLayout) {
  const Ints sizes[] = {{256, 256, 48}, {384, 64, 36}, {3, 260, 40}, {515, 10, 33}, {132, 68, 20}, {8, 12, 40000}};
  for (const Ints& size : sizes) {
    SCOPED_TRACE(::testing::PrintToString(size));
    const Graph product = graph_of([&](Graph& g) -> Values {
      return {matmul(g.input("a", {size[0], size[2]}), g.input("b", {size[2], size[1]})) + g.input("c", {size[1]})};
    });
    EXPECT_TRUE(matches_cpu(is_named(Device::Gpu) ? grad_with_loss(product, {"a", "b"}) : product));
  }
}

TEST_F(OnAnAdapter, ConvolutionsInWholeVectorsHaveBothGradients) {
  for (const int64_t groups : {1, 2, 16}) {
    const Graph graph = graph_of([&](Graph& g) -> Values {
      const ConvOptions options{.stride = {2, 1}, .padding = {1}, .dilation = {1, 2}, .groups = groups};
      return {conv2d(g.input("x", {3, 16, 17, 20}), g.input("w", {16, 16 / groups, 3, 3}), options)};
    });
    EXPECT_TRUE(matches_cpu(grad_with_loss(graph, {"x", "w"}))) << groups << " groups";
  }
}

TEST_F(OnAnAdapter, StridedAndDepthwiseConvolutionsAreRightAtTheirEdges) {
  const auto convolving = [](const Shape& x, const Shape& w, const ConvOptions& options) {
    const Graph graph = graph_of([&](Graph& g) -> Values { return {conv(g.input("x", x), g.input("w", w), options)}; });
    return grad_with_loss(graph, {"x", "w"});
  };
  EXPECT_TRUE(
      matches_cpu(convolving({2, 8, 9, 11}, {12, 4, 3, 4}, {.stride = {2, 3}, .padding = {1, 4, 2, 0}, .groups = 2})));
  EXPECT_TRUE(matches_cpu(convolving({2, 5, 23}, {5, 1, 11}, {.stride = {2}, .padding = {1}, .groups = 5})));
  if (!is_named(Device::Gpu)) return;
  EXPECT_TRUE(matches_cpu(convolving({1, 3, 5, 6, 7}, {5, 3, 2, 3, 2}, {.stride = {2, 2, 1}, .padding = {1}})));
  EXPECT_TRUE(matches_cpu(convolving({3, 44, 30, 29}, {44, 1, 7, 7}, {.padding = {3}, .groups = 44})));
  EXPECT_TRUE(matches_cpu(convolving({2, 8, 5, 4, 3}, {8, 1, 3, 2, 3}, {.padding = {1}, .groups = 8})));
  const Graph transposed = graph_of([](Graph& g) -> Values {
    return {conv_transpose(g.input("x", {2, 8, 5, 6}), g.input("w", {8, 4, 4, 4}), {.stride = {2}, .padding = {1}})};
  });
  EXPECT_TRUE(matches_cpu(transposed));
}

TEST_F(OnAnAdapter, DepthwiseConvolutionsOfIntegersAreExact) {
  for (const int64_t channels : {4, 3}) {
    const Tensor x = Tensor::normal({1, channels, 6, 7}, 1, 40).cast(DType::I8);
    const Graph graph = graph_of([&](Graph& g) -> Values {
      const Value w = g.param("w", Tensor::normal({channels, 1, 17, 17}, 2, 40).cast(DType::I8));
      const WindowAttributes window{{17, 17}, {1, 1}, {1, 1}, {8, 8}, {8, 8}, channels};
      return {integer_conv({g.input("x", x.shape(), DType::I8)}, {w}, window)};
    });
    EXPECT_TRUE(close(run(Device::Gpu, graph, {{"x", x}}), run(Device::Reference, graph, {{"x", x}}))) << channels;
  }
}

TEST_F(OnAnAdapter, ProductsOf16BitFloatsAddUpInF32WithOrWithoutShaderF16) {
  const auto check = [](DType dtype, double tolerance) {
    const Graph graph = graph_of([&](Graph& g) -> Values {
      const Value a = slice(g.input("a", {36, 140}, dtype), 1, {.start = 12});
      return {matmul(a, g.input("b", {128, 20}, dtype))};
    });
    EXPECT_TRUE(matches_cpu(graph, {}, tolerance)) << to_string(dtype);
  };
  check(DType::F16, 0x1p-10);
  check(DType::BF16, 0x1p-7);
  const ScopedAbilities poor({});
  check(DType::F16, 0x1p-10);
}

TEST_F(OnAnAdapter, LongLinesAreRightBeyondTheSoftwareDriversLoopLimit) {
  constexpr int64_t kLength = 70001;
  const Tensor indices = Tensor::empty({kLength}, DType::I64);
  for (int64_t at = 0; at < kLength; ++at) indices.mutable_data<int64_t>()[at] = at * at % 11 - 5;
  const Graph graph = graph_of([](Graph& g) -> Values {
    const Value x = g.input("x", {kLength}), index = g.input("index", {kLength}, DType::I64);
    return {cumsum(x),
            argmax(x),
            sum(x * x),
            sort(slice(x, 0, {.stop = 3001})),
            scatter_along(g.full({7}, 1), index, x, 0),
            scatter_along(g.full({7}, 1), index, abs(x), 0, ScatterMode::Add)};
  });
  EXPECT_TRUE(matches_cpu(graph, {{"index", indices}}));
}

TEST_F(OnAnAdapter, ALoopThatTheDriverEndsEarlyIsAnErrorAndNotAWrongResult) {
  constexpr int64_t kWindow = 70000;
  const Graph graph =
      graph_of([](Graph& g) -> Values { return {avgpool(g.input("x", {1, 1, kWindow}), {.window = {kWindow}})}; });
  try {
    EXPECT_NEAR(run(Device::Gpu, graph, {{"x", Tensor::full({1, 1, kWindow}, 2)}})[0].item<double>(), 2, 1e-5);
  } catch (const Error& error) {
    EXPECT_TRUE(abilities_of(Device::Gpu).is_emulated);
    EXPECT_NE(std::string(error.what()).find("ended a loop early"), std::string::npos) << error.what();
  }
}

TEST_F(OnAnAdapter, RandomGraphsAgreeWithReference) {
  for (uint64_t seed = 0; seed < (is_named(Device::Gpu) ? 150 : 12); ++seed) {
    const test::RandomGraph random = test::make_random_graph(seed);
    if (const auto refused = first_unsupported_op(Device::Gpu, random.graph)) {
      EXPECT_NE(refused->reason.find("64"), std::string::npos) << refused->reason;
    } else {
      EXPECT_EQ(test::disagreement_with_reference(random, Device::Gpu), "") << "seed " << seed;
    }
  }
}

}  // namespace
}  // namespace cotan::webgpu
