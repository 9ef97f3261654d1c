// The mixed policies, on every device that is there.
#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>

#include "cotan/nn.h"
#include "cotan/session.h"
#include "cotan/transforms.h"
#include "support/testing.h"
#include "transforms/passes.h"

namespace cotan {
namespace {

constexpr std::pair<PrecisionPolicy, DType> kMixed[] = {{PrecisionPolicy::AutoMixed, DType::F16},
                                                        {PrecisionPolicy::AutoMixedBf16, DType::BF16}};

Value seeded(Graph& g, const std::string& name, const Shape& shape) {
  return g.param(name, Tensor::normal(shape, std::hash<std::string>()(name), 0.5));
}

/// Of the sum of `y` times seeded numbers, for every parameter.
Graph gradients_of(const Value& y) {
  Graph& g = y.graph();
  g.set_outputs({sum(y * g.constant(Tensor::normal(y.shape(), 7)))});
  Names wrt;
  for (const Graph::Param& param : g.params()) wrt.emplace_back(param.name);
  return grad_with_loss(g, wrt);
}

void expect_aligned_with_f32(const Graph& graph, const Feeds& feeds = {}) {
  const std::vector<Tensor> expected = Session(Device::Reference).compile(graph).run(feeds);
  testing::for_each_device([&](Device device) {
    for (const auto& [policy, half] : kMixed) {
      if (!supports_graph(device, graph, policy)) continue;
      const std::vector<Tensor> actual = Session(device).with_policy(policy).compile(graph).run(feeds);
      for (size_t i = 0; i < expected.size(); ++i) {
        ASSERT_EQ(actual[i].type(), expected[i].type());
        EXPECT_GT(testing::cosine(actual[i], expected[i]), 0.99) << to_string(policy) << " " << graph.outputs()[i].name;
      }
    }
  });
}

/// Whether the graph has such nodes, and all take that type first.
bool all_take(const Graph& graph, OpKind kind, DType dtype) {
  int count = 0;
  for (const Node& node : graph.nodes()) {
    if (node.kind != kind) continue;
    if (graph.type(node.operands[0]).dtype != dtype) return false;
    ++count;
  }
  return count > 0;
}

TEST(MixedPrecision, ALayersGradientFollowsF32AndItsMatmulsReallyAreF16) {
  Graph g;
  const Value x = g.input("x", {2, 3}), w = seeded(g, "W", {3, 4});
  {
    const NameScope scope(g, "product");
    const Value product = matmul(x, w);
    const NameScope rest(g, "");
    g.set_outputs({sum(silu(product))});
  }
  const Graph graph = grad_with_loss(g, {w});
  expect_aligned_with_f32(graph, {{"x", Tensor::normal({2, 3}, 1)}});
  for (const DeviceStatus& status : devices()) {
    if (!status.available) continue;
    int matmuls = 0;
    for (const Plan::Step& step :
         Session(status.device).with_policy(PrecisionPolicy::AutoMixed).compile(graph).plan().steps) {
      if (step.kernel.find("matmul") == std::string::npos) continue;
      ++matmuls;
      for (size_t i = 0; i < 2; ++i)
        EXPECT_EQ(step.operands.at(i).dtype, DType::F16) << to_string(status.device) << " " << step.kernel;
    }
    EXPECT_EQ(matmuls, 2) << to_string(status.device);
  }
}

TEST(MixedPrecision, ALeftPaddedBatchWithAFiniteMaskStaysFinite) {
  // Row 0 has two padded positions, so its first queries see nothing but the lowest float.
  std::vector<float> mask;
  for (int i = 0; i < 2 * 4 * 4; ++i) mask.push_back(i % 4 > i / 4 % 4 || (i < 16 && i % 4 < 2) ? -FLT_MAX : 0);
  for (const bool spelled_out : {false, true}) {
    Graph g;
    const Value x = seeded(g, "x", {2, 2, 4, 8}), bias = g.input("mask", {2, 1, 4, 4});
    const auto project = [&](const char* name) { return matmul(x, seeded(g, name, {8, 8})); };
    const Value q = project("q"), k = project("k"), v = project("v");
    const Value y = spelled_out ? matmul(softmax(matmul(q, transpose(k)) + bias), v)
                                : attention(q, k, v, AttentionLayout::BHSD, {.bias = bias});
    expect_aligned_with_f32(gradients_of(y), {{"mask", mask}});
  }
}

TEST(MixedPrecision, ActivationsAreNarrowAndStatisticsAndSumsAreNot) {
  Graph g;
  const auto vector = [&](const char* name, int64_t size) { return seeded(g, name, {size}); };
  Value x = conv2d(seeded(g, "x", {4, 2, 6, 6}), seeded(g, "filters", {4, 2, 3, 3}), {.padding = {1}});
  x = batch_norm_training(x, vector("gamma", 4), vector("beta", 4)).y;
  x = maxpool2d(relu(x), {.window = {2}});
  x = gelu(matmul(flatten(x, 1), seeded(g, "w", {36, 8})) + vector("bias", 8));
  const Graph graph = gradients_of(softmax(layer_norm(x, vector("scale", 8), vector("shift", 8))));
  expect_aligned_with_f32(graph);
  for (const auto& [policy, half] : kMixed) {
    const Graph mixed = apply_policy(graph, policy);
    verify(mixed);
    using enum OpKind;
    for (const OpKind kind : {Conv, ConvBackwardWeight, BatchNorm, Relu, MaxPool, MatMul, Activation, LayerNorm}) {
      EXPECT_TRUE(all_take(mixed, kind, half)) << to_string(kind);
    }
    for (const OpKind kind : {Softmax, SoftmaxBackward, ReduceSum})
      EXPECT_TRUE(all_take(mixed, kind, DType::F32)) << to_string(kind);
  }
}

TEST(MixedPrecision, RotaryAnglesAndLargeExponentialsStayExact) {
  Graph g;
  const Value angles = matmul(g.input("position", {1, 1}), g.input("frequency", {1, 1}));
  const Value large = exp(matmul(g.full({1, 2}, 1), g.input("w", {2, 1})));
  g.set_outputs({angles, large});
  const std::vector<Tensor> out = Session()
                                      .with_policy(PrecisionPolicy::AutoMixed)
                                      .compile(g)
                                      .run({{"position", {70001.0}}, {"frequency", {1.0}}, {"w", {10.0, 10.0}}});
  EXPECT_EQ(out[0].item<float>(), 70001);
  EXPECT_NEAR(out[1].item<double>() / std::exp(20), 1, 1e-5);
}

}  // namespace
}  // namespace cotan
