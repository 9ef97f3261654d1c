// Which kernel a convolution gets, and that it still matches `Reference` with frozen weights and a fused epilogue.
#include <algorithm>

#include "support/testing.h"

namespace cotan::testing {
namespace {

void check_layer(const Shape& image, const Shape& filters, const ConvOptions& options, std::string_view kernel) {
  SCOPED_TRACE(kernel);
  Graph graph;
  const Value x = graph.input("x", image), w = graph.param("w", Tensor::normal(filters, 1, 0.2));
  const Value y = conv(x, w, graph.param("bias", Shape{filters[0]}), options);
  graph.set_outputs({tanh(y + graph.input("residual", y.shape()))});
  const Feeds feeds = seed_graph(graph);
  const std::vector<Tensor> expected = run(Device::Reference, graph, feeds);
  for_each_target([&](Device device) {
    if (device != Device::Cpu) return;
    const CompiledGraph compiled = Session(device).compile(graph);
    EXPECT_TRUE(close(compiled.run(feeds), expected, 1e-4));
    const auto is_kernel = [&](const Plan::Step& step) { return step.kernel.find(kernel) != std::string::npos; };
    EXPECT_EQ(std::ranges::count_if(compiled.plan().steps, is_kernel), 1);
  });
}

TEST(KernelLowerings, EachConvolutionAlgorithmTakesAnEpilogue) {
  check_layer({2, 3, 9, 53}, {5, 3, 3, 3}, {.padding = {1}}, "planar");
  check_layer({2, 4, 70}, {4, 1, 5}, {.groups = 4}, "planar");
  check_layer({2, 3, 9, 53}, {5, 3, 3, 3}, {.stride = {2}}, "implicit gemm");
  check_layer({2, 20, 9, 11}, {20, 1, 3, 3}, {.padding = {1}, .groups = 20}, "depthwise");
  check_layer({1, 48, 12, 15}, {64, 48, 3, 3}, {.padding = {1}}, "winograd");
}

}  // namespace
}  // namespace cotan::testing
