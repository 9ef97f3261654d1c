// The CPU runs f64 and every type of integer in its own kernels, and a formula in f64 as one pass.
#include <cmath>

#include "conformance/table.h"
#include "support/allocations.h"
#include "support/testing.h"
#include "transforms/differentiate.h"

namespace cotan::testing {
namespace {

void expect_no_plain_step(const CompiledGraph& compiled) {
  for (const Plan::Step& step : compiled.plan().steps) EXPECT_FALSE(step.kernel.ends_with("(plain)")) << step.kernel;
}

TEST(CpuTypes, NoRowOfTheConformanceTableHasAPlainStepInF64) {
  for (const conformance::Case& row : conformance::table()) {
    SCOPED_TRACE(row.name);
    const Graph graph = row.graph(DType::F64);
    const Names wrt = row.differentiable();
    expect_no_plain_step(Session(Device::Cpu).compile(wrt.empty() ? graph : grad_with_loss(graph, wrt)));
  }
}

TEST(CpuTypes, ExtremesOfNothingAreFilledIn) {
  for (const DType dtype : {DType::F64, DType::F16, DType::I8, DType::U64, DType::Bool}) {
    Graph graph;
    const Value x = graph.input("x", {3, 0}, dtype);
    graph.set_outputs({reduce_max(x, {1}), reduce_min(x, {1})});
    const Feeds feeds{{"x", Tensor::empty({3, 0}, dtype)}};
    const CompiledGraph compiled = Session(Device::Cpu).compile(graph);
    expect_no_plain_step(compiled);
    for (const size_t i : {0, 1})
      EXPECT_TRUE(holds(compiled.run(feeds)[i], run(Device::Reference, graph, feeds)[i].to_vector<double>()));
  }
}

/// The row with integers for its floats, if its ops take those and make no floats.
std::optional<Graph> in_integers(const conformance::Case& row, DType dtype) {
  try {
    Graph graph = row.graph(dtype);
    const auto gives_floats = [](const Node& node) { return is_float(node.results[0].dtype); };
    if (std::ranges::none_of(graph.nodes(), gives_floats)) return graph;
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::InvalidArgument) << error.what();
  }
  return std::nullopt;
}

TEST(CpuTypes, EveryRowThatTakesIntegersIsRightInEachTypeWithoutAPlainStep) {
  using enum DType;
  for (const DType dtype : {I8, I16, I32, I64, U8, U16, U32, U64}) {
    int rows = 0;
    for (const conformance::Case& row : conformance::table()) {
      SCOPED_TRACE(row.name + " in " + to_string(dtype));
      const std::optional<Graph> graph = in_integers(row, dtype);
      if (!graph) continue;
      ++rows;
      const CompiledGraph compiled = Session(Device::Cpu).compile(*graph);
      expect_no_plain_step(compiled);
      const Feeds feeds = row.feeds(dtype);
      EXPECT_EQ(compiled.run(feeds)[0].to_vector<int64_t>(),
                run(Device::Reference, *graph, feeds)[0].to_vector<int64_t>());
    }
    EXPECT_GT(rows, 20);
  }
}

/// A loss with a branch and a table in it, and its gradients by a dozen single numbers.
Graph long_formula(const Shape& points) {
  Graph g;
  const Value x = g.input("x", points, DType::F64);
  const Value place = g.iota(points, 0, DType::I64);
  Value y = gather(g.input("table", {7}, DType::F64), place & 3) + sin(cast(place, DType::F64));
  Values numbers;
  for (int term = 0; term < 4; ++term) {
    for (const char* name : {"height", "middle", "width"})
      numbers.push_back(g.input(name + std::to_string(term), {}, DType::F64));
    const Value &height = numbers.end()[-3], &middle = numbers.end()[-2], &width = numbers.back();
    const Value z = (x - middle) / (width * width + 1);
    y = y + height * where((z > -1) & (z < 2), exp(-z * z), tanh(z));
  }
  const Value loss = mean(y * y);
  Values outputs = append_gradients(loss, full_like(loss, 1), numbers);
  outputs.push_back(loss);
  g.set_outputs(outputs);
  return g;
}

TEST(CpuFormulas, AValueAndItsGradientsAreOnePassThatAllocatesNothing) {
  for (const Shape& points : {Shape{100}, Shape{4099}, Shape{130, 37}}) {
    Graph g = long_formula(points);
    const Feeds feeds = seed_graph(g);
    const std::vector<Tensor> expected = run(Device::Reference, g, feeds);
    for_each_target([&](Device device) {
      if (device != Device::Cpu) return;
      const CompiledGraph compiled = Session(device).with_threads(3).compile(g);
      const auto reads_points = [&](const Plan::Step& step) {
        return std::ranges::count(step.operands, TensorType{points, DType::F64}) > 0;
      };
      EXPECT_EQ(std::ranges::count_if(compiled.plan().steps, reads_points), 1);
      const std::vector<Tensor> outputs = compiled.run(feeds);
      compiled.run(feeds, outputs);
      const int64_t warm = allocation_count();
      compiled.run(feeds, outputs);
      EXPECT_EQ(allocation_count(), warm);
      EXPECT_TRUE(close(outputs, expected, 1e-13));
    });
  }
}

TEST(CpuFormulas, LongSumsKeepTheirPrecision) {
  for (const Shape& shape : {Shape{1, 1000003}, Shape{3, 100003}}) {
    Graph g;
    const Value x = g.input("x", shape, DType::F64, {.fill = 0.1});
    g.set_outputs({mean(x, {1}), mean(transpose(x), {0})});
    for (const Tensor& means : run(Device::Cpu, g)) EXPECT_TRUE(holds(means, std::vector(shape[0], 0.1), 2e-15));
  }
}

}  // namespace
}  // namespace cotan::testing
