// Work that is cut for more threads than the machine may have gives the results of one thread, and repeats them.
#include <cmath>
#include <cstring>

#include "support/testing.h"
#include "transforms/differentiate.h"

namespace cotan::testing {
namespace {

/// Checks `build`'s result with frozen weights, and then its gradients.
void check_on_many_threads(const std::function<Value(Graph&)>& build) {
  for (const bool differentiates : {false, true}) {
    Graph graph;
    Values outputs{build(graph)}, weights;
    for (const Graph::Param& param : graph.params()) weights.push_back(graph.value(param.id));
    if (differentiates) outputs = append_gradients(outputs[0], graph.input("dy", outputs[0].shape()), weights);
    graph.set_outputs(outputs);
    const Feeds feeds = seed_graph(graph);
    const std::vector<Tensor> expected = run(Session(Device::Cpu).with_threads(1), graph, feeds);
    for (const int threads : {8, 16, 64}) {
      SCOPED_TRACE(::testing::Message() << threads << " threads, gradients " << differentiates);
      const CompiledGraph compiled = Session(Device::Cpu).with_threads(threads).compile(graph);
      const std::vector<Tensor> results = compiled.run(feeds), again = compiled.run(feeds);
      for (size_t index = 0; index < results.size(); ++index) {
        EXPECT_TRUE(close(results[index], expected[index]));
        EXPECT_EQ(std::memcmp(results[index].raw(), again[index].raw(), results[index].byte_count()), 0);
      }
    }
  }
}

Value weight(Graph& graph, const Shape& shape, int64_t fan_in) {
  const uint64_t count = graph.params().size();
  return graph.param("w" + std::to_string(count), Tensor::normal(shape, count, 1 / std::sqrt(fan_in)));
}

TEST(ManyCores, ShareRowsColumnsAndDepthOfProducts) {
  const int64_t sizes[][3] = {{131, 203, 300}, {1, 150, 3001}, {3, 19, 9011},
                              {5003, 9, 70},   {50, 530, 260}, {700, 70, 600}};
  for (const auto& size : sizes) {
    check_on_many_threads([&](Graph& graph) {
      const Value x = graph.input("x", {size[0], size[2]}), w = weight(graph, {size[2], size[1]}, size[2]);
      return tanh(matmul(x, w) + weight(graph, {size[1]}, 1) + graph.input("residual", {size[0], size[1]}));
    });
  }
}

TEST(ManyCores, ShareConvolutions) {
  const Shape images[] = {{1, 70, 7, 7}, {1, 50, 15, 14}, {1, 33, 29, 27}, {3, 17, 30, 31}};
  for (const Shape& image : images) {
    check_on_many_threads([&](Graph& graph) {
      Value x = graph.input("x", image);
      x = tanh(conv2d(x, weight(graph, {83, image[1], 3, 3}, 9 * image[1]), {.padding = {1}}));
      x = tanh(conv2d(x, weight(graph, {40, 83, 3, 3}, 9 * 83), {.padding = {1}}));
      return conv2d(x, weight(graph, {11, 40, 2, 2}, 4 * 40), {.stride = {2}});
    });
  }
}

TEST(ManyCores, ShareATransformersLayer) {
  check_on_many_threads([](Graph& graph) {
    Value x = graph.input("x", {1, 130, 96});
    x = layer_norm(matmul(x, weight(graph, {96, 96}, 96)), weight(graph, {96}, 1), weight(graph, {96}, 1));
    const Value heads = reshape(x, {1, 130, 3, 32});
    x = x + reshape_like(attention(heads, heads, heads, AttentionLayout::BSHD, MaskKind::Causal), x);
    return log_softmax(gelu(matmul(x, weight(graph, {96, 200}, 96))));
  });
}

}  // namespace
}  // namespace cotan::testing
