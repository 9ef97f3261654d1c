// Matmuls and windows in f64, and matmuls of integers: each has a kernel, matches `Reference`, and allocates nothing.
#include <algorithm>
#include <cmath>

#include "support/allocations.h"
#include "support/testing.h"

namespace cotan::testing {
namespace {

constexpr DType kF64 = DType::F64;

/// No step may be plain, and each of `kernels` must start the name of one.
void check(Graph graph, const std::vector<std::string>& kernels, Feeds feeds = {}) {
  if (feeds.empty()) feeds = seed_graph(graph);
  const std::vector<Tensor> expected = run(Device::Reference, graph, feeds);
  for_each_target([&](Device device) {
    if (device != Device::Cpu) return;
    for (const int threads : {1, 3}) {
      const CompiledGraph compiled = Session(device).with_threads(threads).compile(graph);
      const std::vector<Tensor> outputs = compiled.run(feeds);
      compiled.run(feeds, outputs);
      const int64_t warm = allocation_count();
      compiled.run(feeds, outputs);
      EXPECT_EQ(allocation_count(), warm);
      EXPECT_TRUE(close(outputs, expected, 1e-11));
      const std::vector<Plan::Step> steps = compiled.plan().steps;
      for (const Plan::Step& step : steps) EXPECT_FALSE(step.kernel.ends_with("(plain)")) << step.kernel;
      for (const std::string& kernel : kernels)
        EXPECT_TRUE(std::ranges::any_of(steps, [&](auto& step) { return step.kernel.starts_with(kernel); })) << kernel;
    }
  });
}

/// The graph of `y`, and of its gradients along a further input.
Graph with_gradients(Graph& graph, const Value& y, const Names& names) {
  graph.set_outputs({sum(y * graph.input("dy", y.shape(), y.dtype()))});
  return grad_with_loss(graph, names);
}

TEST(BeyondF32, AFrozenF64LayerKeepsItsDigitsThroughItsEpilogue) {
  for (const auto& [rows, depth] : {std::pair(700, 19), std::pair(9, 3000)}) {
    Graph graph;
    const Value x = graph.input("x", {rows, depth}, kF64), bias = graph.param("bias", Shape{70}, kF64);
    const Value y = matmul(x, graph.param("w", Shape{depth, 70}, kF64)) + bias;
    graph.set_outputs({relu(y + graph.input("residual", y.shape(), kF64))});
    check(graph, {"matmul"});
  }
}

TEST(BeyondF32, BatchesAreReadThroughViews) {
  Graph graph;
  const Value a = graph.input("a", {5, 7, 4, 3}, kF64), b = graph.input("b", {7, 6, 3}, kF64);
  graph.set_outputs({tanh(matmul(a, transpose(b)))});
  check(graph, {"matmul"});
}

TEST(BeyondF32, GatheredMatricesAreNotTakenForF32) {
  Graph graph;
  const Value x = graph.input("x", {3, 2, 64}, kF64), picks = argmax(sum(x, {1}));
  graph.set_outputs({matmul(x, gather(graph.param("stack", Shape{64, 64, 16}, kF64), picks))});
  check(graph, {"matmul"});
}

TEST(BeyondF32, IntegerProductsWrap) {
  for (const DType dtype :
       {DType::I8, DType::U8, DType::I16, DType::U16, DType::I32, DType::U32, DType::I64, DType::U64}) {
    Graph graph;
    const auto numbers = [&](const Shape& shape, int64_t factor) {
      std::vector<int64_t> values(shape.element_count());
      for (int64_t index = 0; index < std::ssize(values); ++index) values[index] = index * factor % 127;
      return Tensor(values, shape).cast(dtype);
    };
    graph.set_outputs({matmul(graph.input("x", {2, 9, 40}, dtype), graph.param("w", numbers({40, 11}, 29))) + 1});
    check(graph, {"matmul"}, {{"x", numbers({2, 9, 40}, 53)}});
  }
}

void check_convolution(const Shape& image, const Shape& filters, const ConvOptions& options) {
  SCOPED_TRACE(to_string(image) + " by " + to_string(filters));
  Graph graph;
  const Value y = conv(graph.input("x", image, kF64), graph.param("w", filters, kF64), options);
  graph.set_outputs({y});
  check(graph, {"conv (tap by tap)"});  // which may stay channels-first
  check(with_gradients(graph, y, {"x", "w"}), {"conv_backward_input", "conv_backward_weight"});
}

TEST(BeyondF32, ConvolutionsRunInAllThreePasses) {
  check_convolution({2, 3, 5, 53}, {5, 3, 3, 3}, {.padding = {1}});
  check_convolution({2, 18, 9, 11}, {21, 6, 3, 2}, {.stride = {2, 3}, .padding = {2, 0, 1, 3}, .groups = 3});
  check_convolution({2, 11, 7, 8}, {11, 1, 3, 3}, {.padding = {1}, .dilation = {2}, .groups = 11});
  check_convolution({1, 1, 2500}, {1, 1, 7}, {.stride = {2}, .padding = {3}});
  check_convolution({1, 2, 30, 1}, {3, 2, 5, 1}, {});
  check_convolution({1, 2, 4, 5, 3}, {3, 2, 2, 3, 2}, {.stride = {1, 2, 1}, .padding = {1}});
  check_convolution({1, 190, 4}, {130, 190, 3}, {});
}

TEST(BeyondF32, PoolsRunForwardsAndBackwards) {
  const PoolOptions options{.window = {3, 2}, .stride = {2, 1}, .padding = {1}, .ceil_mode = true};
  Graph graph;
  const Value x = graph.input("x", {3, 5, 12, 41}, kF64);
  check(with_gradients(graph, maxpool(x, options) * avgpool(x, options), {"x"}), {"maxpool", "window_sum"});
}

TEST(BeyondF32, TheFirstNanOrElseTheFirstMaximumWins) {
  Graph graph;
  const Value x = graph.input("x", {1, 1, 9}, kF64);
  graph.set_outputs({maxpool(x, {.window = {3}}), maxpool_indices(x, {.window = {3}})});
  const std::vector<double> values{1, 2, 2, 7, NAN, NAN, -INFINITY, -INFINITY, -INFINITY};
  const std::vector<Tensor> results = run(Device::Cpu, graph, {{"x", Tensor(values, {1, 1, 9})}});
  EXPECT_TRUE(holds(results[0], {2, NAN, -INFINITY}));
  EXPECT_TRUE(holds(results[1], {1, 4, 6}));
}

TEST(BeyondF32, TheTangentOfAMaxPoolFindsItsPositions) {
  for (const DType dtype : {DType::F32, kF64}) {
    Graph graph;
    graph.set_outputs({maxpool(graph.input("x", {2, 5, 7, 9}, dtype), {.window = {2}})});
    check(jvp(graph, {"x"}), {"window_argmax"});
  }
}

}  // namespace
}  // namespace cotan::testing
