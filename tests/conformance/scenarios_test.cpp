// Whole small programs that every device must get right. Mixed precision has its own tests.
#include <cmath>
#include <future>
#include <latch>
#include <thread>

#include "support/testing.h"

namespace cotan {
namespace {

using namespace cotan::testing;
using enum AttentionLayout;
using Builder = std::function<Value(Graph&)>;

Graph graph_of(const Builder& build) {
  Graph graph;
  graph.set_outputs({build(graph)});
  return graph;
}

/// As it is and decomposed, on every device, with seeded inputs and cotangents.
void expect_close_everywhere(Graph graph, const Feeds& more = {}) {
  Feeds feeds = seed_graph(graph);
  for (const Feed& feed : more) {
    std::erase_if(feeds, [&](const Feed& seeded) { return seeded.name == feed.name; });
    feeds.push_back(feed);
  }
  const std::vector<Tensor> expected = run(Device::Reference, graph, feeds);
  const Graph decomposed = decompose_backward_ops_except(graph);
  for_each_target([&](Device device) {
    EXPECT_TRUE(close(run(device, graph, feeds), expected));
    EXPECT_TRUE(close(run(device, decomposed, feeds), expected));
  });
}

Graph layer_gradient(const std::function<Value(const Value&)>& head) {
  return grad_with_loss(
      graph_of([&](Graph& g) { return sum(head(matmul(g.input("x", {2, 3}), g.param("W", {3, 4})))); }), {"W"});
}

TEST(Scenario, ALayersLossAndWeightGradientAreClose) {
  const auto weighted = [](const Value& z) { return softmax(z) * z.graph().constant(Tensor::normal({2, 4}, 5)); };
  for (const Graph& graph : {layer_gradient(silu), layer_gradient(relu), layer_gradient(weighted)}) {
    expect_close_everywhere(graph);
    expect_close_everywhere(graph, {{"d_output", {1.0F}}});
    for_each_device([&](Device device) { EXPECT_TRUE(supports_graph(device, graph)); });
  }
  Graph constant = layer_gradient([](const Value& z) { return softmax(z); });
  const Feeds feeds{seed_graph(constant)[0]};
  for_each_device([&](Device device) {
    EXPECT_TRUE(holds(run(device, constant, feeds)[1], std::vector<double>(12), 1e-6));
    for (const OpKind kind :
         {OpKind::ReluBackward, OpKind::ActivationBackward, OpKind::RmsNormBackward, OpKind::AdaLayerNormBackward}) {
      EXPECT_TRUE(supports(device, kind)) << to_string(kind);
    }
  });
}

TEST(Scenario, NormBackwardOpsRunAlone) {
  for (const Shape& shape : {Shape{2, 4}, Shape{3, 4}}) {
    for (const auto op :
         {rms_norm_backward_input, rms_norm_backward_gamma, rms_norm_backward_beta, layer_norm_backward_gamma}) {
      expect_close_everywhere(graph_of([&](Graph& g) {
        return op(g.input("x", shape), g.input("gamma", {4}), g.input("dy", shape), {.eps = 1e-6});
      }));
    }
  }
  for (const Shape& shape : {Shape{1, 4, 2, 2}, Shape{2, 4, 2, 2}}) {
    for (const auto op : {group_norm_backward_input, group_norm_backward_gamma}) {
      expect_close_everywhere(graph_of([&](Graph& g) {
        return op(g.input("x", shape), g.input("gamma", {4}), g.input("dy", shape), {.groups = 2});
      }));
    }
  }
  const Graph packed = graph_of([](Graph& g) {
    return ada_layer_norm_backward_packed(g.input("x", {2, 3, 4}), g.input("scale", {2, 1, 4}),
                                          g.input("shift", {2, 1, 4}), g.input("dy", {2, 3, 4}));
  });
  EXPECT_EQ(packed.type(packed.outputs()[0].id).shape, Shape{40});
  expect_close_everywhere(packed);
}

TEST(Scenario, MaxPoolBackwardRunsAloneAtAnySize) {
  const auto backward = [](const Shape& x) {
    return graph_of([&](Graph& g) {
      return maxpool2d_backward(g.input("x", x), g.input("dy", {x[0], x[1], x[2] / 2, x[3] / 2}),
                                {.window = {2, 2}, .stride = {2, 2}});
    });
  };
  const Tensor tied = Tensor::normal({1, 2, 4, 4}, 1);
  for (const int at : {0, 1, 4, 5}) tied.mutable_data<float>()[at] = 3;
  expect_close_everywhere(backward(tied.shape()), {{"x", tied}});
  expect_close_everywhere(backward({8, 64, 56, 56}));
}

TEST(Scenario, CausalAttentionGradientsAreCloseInBothLayouts) {
  const std::pair<AttentionLayout, Shape> cases[] = {
      {BHSD, {1, 1, 3, 4}}, {BSHD, {1, 3, 2, 4}}, {BHSD, {2, 3, 3, 4}}, {BSHD, {2, 3, 3, 4}}};
  for (const auto& entry : cases) {
    const Shape& shape = entry.second;
    const Graph forward = graph_of([&](Graph& g) {
      return attention(g.input("q", shape), g.input("k", shape), g.input("v", shape), entry.first, MaskKind::Causal);
    });
    expect_close_everywhere(grad_with_loss(forward, {"q", "k", "v"}));
  }
}

TEST(Scenario, CrossEntropyTakesFloatLabels) {
  const Graph loss = graph_of([](Graph& g) {
    return sum(
        softmax_cross_entropy_with_logits(matmul(g.input("x", {4, 5}), g.param("W", {5, 3})), g.input("labels", {4})));
  });
  expect_close_everywhere(grad_with_loss(loss, {"W"}), {{"labels", {2.0F, 0.0F, 1.0F, 2.0F}}});
}

TEST(Scenario, ConvolutionGradientsFollowFromLinearity) {
  const Graph scaled = graph_of([](Graph& g) {
    return sum(conv2d(g.input("x", {1, 1, 4, 4}) * g.input("s", {}), g.param("W", Tensor::normal({2, 1, 3, 3}, 1))));
  });
  const Graph narrow =
      graph_of([](Graph& g) { return sum(conv2d(g.input("x", {1, 1, 4, 4}), g.input("W", {1, 1, 1, 2}))); });
  const Tensor x = Tensor::normal({1, 1, 4, 4}, 2);
  for_each_device([&](Device device) {
    const auto loss_at = [&](float first, float second) {
      return run(device, narrow, {{"x", x}, {"W", {first, second}}})[0].item<double>();
    };
    const std::vector<double> slopes{loss_at(1.5F, 2) - loss_at(0.5F, 2), loss_at(1, 2.5F) - loss_at(1, 1.5F)};
    for (const bool decomposed : {false, true}) {
      const auto gradient = [&](const Graph& graph, const char* wrt) {
        return decomposed ? decompose_backward_ops_except(grad_with_loss(graph, {wrt})) : grad_with_loss(graph, {wrt});
      };
      const std::vector<Tensor> out = run(device, gradient(scaled, "s"), {{"x", x}, {"s", {1.0F}}});
      EXPECT_TRUE(close(out[1], out[0]));
      EXPECT_TRUE(holds(run(device, gradient(narrow, "W"), {{"x", x}, {"W", {1.0F, 2.0F}}})[1], slopes, 1e-4));
    }
  });
}

TEST(Scenario, ElementwiseGradientsMatchCentralDifferences) {
  const std::vector<double> points{0.3, 0.9, 2.5, -0.4, -1.7};
  const std::pair<Value (*)(const Value&), double (*)(double)> functions[] = {
      {[](const Value& x) { return sqrt(x + 2); }, [](double x) { return std::sqrt(x + 2); }},
      {relu, [](double x) { return std::max(x, 0.0); }},
      {sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }}};
  for (const auto& function : functions) {
    std::vector<double> slopes;
    for (const double x : points) slopes.push_back((function.second(x + 1e-5) - function.second(x - 1e-5)) / 2e-5);
    const Graph graph = grad_with_loss(graph_of([&](Graph& g) { return function.first(g.input("x", {5})); }), {"x"});
    for_each_device([&](Device device) { EXPECT_TRUE(holds(run(device, graph, {{"x", points}})[1], slopes, 1e-5)); });
  }

  const Graph sharp = graph_of([](Graph& g) {
    const Value one = g.constant(Tensor::full({1}, 1)), gain = g.constant(Tensor::full({1}, 200));
    return log(one + exp(gain * g.input("x", {21}))) / gain;
  });
  std::vector<double> xs, gates;
  for (int i = -10; i <= 10; ++i) {
    xs.push_back(i * 0.005);
    gates.push_back(1 / (1 + std::exp(-i)));
  }
  for_each_device([&](Device device) {
    EXPECT_TRUE(holds(run(device, grad_with_loss(sharp, {"x"}), {{"x", xs}})[1], gates, 1e-4));
  });
}

struct Convolution {
  const char* name;
  int64_t n, inputs, outputs, height, width, kernel, stride, padding, groups;
};

class ElevenConvolutions : public ::testing::TestWithParam<Convolution> {};

Tensor sawtooth(const Shape& shape, int step, int period, double scale) {
  Tensor tensor = Tensor::empty(shape);
  int64_t i = 0;
  for (float& element : tensor.mutable_data<float>())
    element = static_cast<float>(static_cast<int>(step * i++ % period - period / 2) * scale);
  return tensor;
}

TEST_P(ElevenConvolutions, AreWithinOneTenThousandthOfReference) {
  const Convolution& c = GetParam();
  const Tensor x = sawtooth({c.n, c.inputs, c.height, c.width}, 7, 23, 0.05);
  const Tensor w = sawtooth({c.outputs, c.inputs / c.groups, c.kernel, c.kernel}, 5, 17, 0.03);
  const auto convolve = [&](const Value& image, const Value& weights) {
    return conv2d(image, weights, {.stride = {c.stride}, .padding = {c.padding}, .groups = c.groups});
  };
  const Graph graph = graph_of([&](Graph& g) { return convolve(g.input("x", x.shape()), g.input("w", w.shape())); });
  const Graph error = graph_of([&](Graph& g) {
    const Shape& shape = graph.type(graph.outputs()[0].id).shape;
    return reduce_max(abs(g.input("got", shape) - g.constant(run(Device::Reference, graph, {{"x", x}, {"w", w}})[0])));
  });
  const CompiledGraph largest_error = Session(Device::Reference).compile(error);
  for_each_target([&](Device device) {
    EXPECT_LT(largest_error.run({{"got", run(device, graph, {{"x", x}, {"w", w}})[0]}})[0].item<double>(), 1e-4);
  });
}

constexpr Convolution kConvolutions[] = {
    {"regular", 1, 4, 6, 6, 6, 3, 1, 1, 1},           {"depthwise_3x3", 1, 8, 8, 6, 6, 3, 1, 1, 8},
    {"depthwise_s2", 1, 8, 8, 7, 7, 3, 2, 1, 8},      {"grouped_2", 2, 8, 8, 5, 5, 3, 1, 1, 2},
    {"large_regular", 1, 64, 64, 64, 64, 3, 1, 1, 1}, {"large_depthwise", 1, 128, 128, 50, 50, 3, 1, 1, 128},
    {"large_1x1", 1, 128, 64, 50, 50, 1, 1, 0, 1},    {"hires_3x3", 1, 8, 8, 800, 600, 3, 1, 1, 1},
    {"hires_dw", 1, 8, 8, 800, 600, 3, 1, 1, 8},      {"hires_1x1", 1, 8, 8, 800, 600, 1, 1, 0, 1},
    {"hires_1ch", 1, 1, 8, 800, 600, 1, 1, 0, 1},
};
INSTANTIATE_TEST_SUITE_P(Scenario, ElevenConvolutions, ::testing::ValuesIn(kConvolutions),
                         [](const auto& info) { return info.param.name; });

TEST(Scenario, OneFuncServesTwoThreadsAndTwoDevicesWhileTheCacheIsCleared) {
  const Func shard = Func("shard",
                          [](Graph& g) {
                            const Value x = g.input("x", {Dim("batch"), 3});
                            return relu(matmul(x, g.param("w", {3, 2})) + g.param("b", {2}));
                          })
                         .with_param("w", Tensor::normal({3, 2}, 1))
                         .with_param("b", {1.5F, 2.5F});
  const Tensor x = Tensor::normal({4, 3}, 2);
  const Tensor serial = shard.run_on(Device::Reference, {{"x", x}})[0];
  for_each_target([&](Device device) {
    std::latch started(1);
    std::atomic<bool> other_has_ended = false;
    auto lasting = std::async(std::launch::async, [&] {
      for (int calls = 0, more = 20; more > 0; ++calls, more -= other_has_ended) {
        EXPECT_TRUE(close(shard.run_on(device, {{"x", x.rows(2, 4)}})[0], serial.rows(2, 4)));
        if (calls == 0) started.count_down();
      }
    });
    std::thread([&] {
      started.wait();
      const Device other = device == Device::Cpu ? Device::Reference : Device::Cpu;
      EXPECT_TRUE(close(shard.run_on(other, {{"x", x.rows(0, 2)}})[0], serial.rows(0, 2)));
      clear_cache();
    }).join();
    other_has_ended = true;
    lasting.get();
  });
}

}  // namespace
}  // namespace cotan
