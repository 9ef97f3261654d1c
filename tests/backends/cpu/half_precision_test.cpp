// On the CPU, 16-bit weights stay 16-bit, and the activations between kernels are f32.
#include <algorithm>
#include <cmath>

#include "cotan/transforms.h"
#include "support/testing.h"

namespace cotan::testing {
namespace {

constexpr DType kHalves[] = {DType::F16, DType::BF16};
constexpr int64_t kDepth = 128, kColumns = 192;

Value weights(Graph& g, const std::string& name, const Shape& shape, DType dtype) {
  return g.param(name, Tensor::normal(shape, std::hash<std::string>()(name), 0.1).cast(dtype));
}

/// Checks the results, that what is hoisted is `copies` of the weights in 16 bits and little else, and that no step
/// reads or writes anything of their size in f32.
void expect_narrow_weights(Graph& graph, int64_t elements, int copies = 1, double tolerance = 1e-4,
                           PrecisionPolicy policy = PrecisionPolicy::AlwaysF32) {
  const Feeds feeds = seed_graph(graph);
  const std::vector<Tensor> expected = run(Device::Reference, graph, feeds);
  for_each_target([&](Device device) {
    if (device != Device::Cpu) return;
    const CompiledGraph compiled = Session(device).with_policy(policy).compile(graph);
    EXPECT_TRUE(close(compiled.run(feeds), expected, tolerance));
    const Plan plan = compiled.plan();
    EXPECT_EQ(plan.hoisted_bytes / (2 * elements), copies);
    const auto is_wide_copy = [&](const TensorType& type) {
      return type.dtype == DType::F32 && type.shape.element_count() == elements;
    };
    for (const Plan::Step& step : plan.steps)
      EXPECT_TRUE(std::ranges::none_of(step.operands, is_wide_copy) && std::ranges::none_of(step.results, is_wide_copy))
          << step.kernel;
  });
}

TEST(HalfPrecision, ACastMatrixIsPackedInSixteenBitsThroughViewsAndScales) {
  for (const DType dtype : kHalves) {
    for (const int64_t rows : {1, 20}) {
      Graph g;
      const Value w = cast(weights(g, "w", {2 * kColumns, kDepth}, dtype), DType::F32);
      g.set_outputs({matmul(g.input("x", {rows, kDepth}), transpose(slice(w, 0, {kColumns}))) * 0.125});
      expect_narrow_weights(g, kDepth * kColumns);
    }
  }
}

TEST(HalfPrecision, WeightsStayNarrowWhereverTheyAreUsed) {
  const std::pair<int, Value (*)(Graph&, const Value&)> uses[] = {
      {1, [](Graph& g, const Value& w) { return matmul(w, g.input("x", {3, kColumns, 2})); }},
      {0, [](Graph& g, const Value& w) { return matmul(w, g.input("x", {kColumns, 200})); }},
      {0, [](Graph& g, const Value& w) { return matmul(g.input("x", {4, 15, 32}), reshape(w, {4, 32, kColumns})); }},
      {2, [](Graph& g, const Value& w) { return matmul(g.input("x", {3, kDepth}), concat({w, reverse(w, {0})}, 1)); }},
      {0, [](Graph& g, const Value& w) { return gather(w, cast(abs(g.input("x", {5})) * 9, DType::I64), 0); }},
  };
  for (const auto& [copies, use] : uses) {
    Graph g;
    g.set_outputs({use(g, cast(weights(g, "w", {kDepth, kColumns}, DType::BF16), DType::F32))});
    expect_narrow_weights(g, kDepth * kColumns, copies);
  }
}

TEST(HalfPrecision, FiltersStayNarrowForwardsAndBackwards) {
  for (const int64_t stride : {1, 2}) {
    Graph g;
    const Value x = g.input("x", {1, 64, 8, 8}), w = cast(weights(g, "w", {64, 64, 3, 3}, DType::F16), DType::F32);
    g.set_outputs({tanh(conv(x, w, {}, {.stride = {stride}, .padding = {1}}))});
    Graph gradient = grad_with_loss(g, {x});
    expect_narrow_weights(gradient, 64 * 64 * 9, 2);
  }
}

TEST(HalfPrecision, ABackwardProductOfManyRowsReadsTheForwardPacking) {
  Graph g;
  const Value x = g.input("x", {260, kDepth});
  g.set_outputs({tanh(matmul(x, transpose(cast(weights(g, "w", {kColumns, kDepth}, DType::BF16), DType::F32))))});
  Graph gradient = grad_with_loss(g, {x});
  expect_narrow_weights(gradient, kDepth * kColumns);
}

Graph layer(DType dtype) {
  Graph g;
  const Value x = g.input("x", {20, kDepth}, dtype);
  const Value y = relu(matmul(x, weights(g, "w", {kDepth, kDepth}, dtype)) + weights(g, "b", {kDepth}, dtype) + x);
  g.set_outputs({layer_norm(y, weights(g, "gamma", {kDepth}, dtype), weights(g, "beta", {kDepth}, dtype))});
  return g;
}

TEST(HalfPrecision, ASixteenBitModelConvertsOnlyItsInputAndOutput) {
  for (const DType dtype : kHalves) {
    Graph graph = layer(dtype);
    expect_narrow_weights(graph, kDepth * kDepth, 1, dtype == DType::F16 ? 2e-3 : 2e-2);
    EXPECT_LE(Session(Device::Cpu).compile(graph).plan().steps.size(),
              Session(Device::Cpu).compile(layer(DType::F32)).plan().steps.size() + 2);
  }
}

TEST(HalfPrecision, MixedBf16NarrowsFrozenWeightsAndAddsNoStep) {
  Graph graph = layer(DType::F32);
  expect_narrow_weights(graph, kDepth * kDepth, 1, 1e-2, PrecisionPolicy::AutoMixedBf16);
  const Session plain(Device::Cpu), mixed = plain.with_policy(PrecisionPolicy::AutoMixedBf16);
  for (const Graph& each : {graph, grad_with_loss(graph, {"x", "w"})})
    EXPECT_EQ(mixed.compile(each).plan().steps.size(), plain.compile(each).plan().steps.size());
}

TEST(HalfPrecision, MixedBf16LeavesIntegersAndAnglesExact) {
  Graph g;
  const Value codes = cast(g.param("codes", Tensor::full({2, 2}, 257, DType::I16)), DType::F32);
  const Value frequencies = g.param("frequencies", Tensor::full({1, 2}, 257));
  const Value x = g.input("x", {2, 2});
  g.set_outputs({matmul(x, codes), matmul(slice(x, 1, {0, 1}), frequencies)});
  const std::vector<Tensor> results =
      run(Session(Device::Cpu).with_policy(PrecisionPolicy::AutoMixedBf16), g, {{"x", Tensor::full({2, 2}, 1)}});
  EXPECT_TRUE(holds(results[0], std::vector(4, 514.0)));
  EXPECT_TRUE(holds(results[1], std::vector(4, 257.0)));
}

TEST(HalfPrecision, AProductIsRoundedWhereverItIsSeen) {
  Graph g;
  const Value x = g.input("x", {2, 2}, DType::F16),
              product = matmul(x, g.param("w", Tensor::full({2, 1}, 2, DType::F16)));
  g.set_outputs({product, cast(product, DType::F32), product > 2048, product - 2048});
  const Tensor rows = Tensor(std::vector<double>{1024, 0.5, 30000, 30000}, {2, 2}).cast(DType::F16);
  const std::vector<Tensor> results = run(Device::Cpu, g, {{"x", rows}});
  EXPECT_TRUE(holds(results[0], {2048, INFINITY}));
  EXPECT_TRUE(holds(results[1], {2048, INFINITY}));
  EXPECT_TRUE(holds(results[2], {0, 1}));
  EXPECT_TRUE(holds(results[3], {1, INFINITY}));  // from 2049, which f16 does not have
}

}  // namespace
}  // namespace cotan::testing
