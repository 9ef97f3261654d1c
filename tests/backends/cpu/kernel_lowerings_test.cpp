// Which kernel a convolution or a norm gets, and that it still matches `Reference` with what is fused into it.
#include <algorithm>

#include "cotan/recurrent.h"
#include "cotan/trainer.h"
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
  check_layer({2, 48, 150}, {70, 48, 7}, {.padding = {9}, .dilation = {3}}, "winograd 1-D");
}

TEST(KernelLowerings, ANormAlongALineStaysChannelsLast) {
  Graph graph;
  const Value x = graph.input("x", {2, 19, 40}), w = graph.param("w", Tensor::normal({19, 19, 3}, 1, 0.2));
  graph.set_outputs({conv(sin(layer_norm(conv(x, w), {}, {})), w)});
  const Feeds feeds = seed_graph(graph);
  const CompiledGraph compiled = Session(Device::Cpu).compile(graph);
  EXPECT_TRUE(close(compiled.run(feeds), run(Device::Reference, graph, feeds), 1e-4));
  EXPECT_EQ(std::ranges::count(compiled.plan().steps, "group_norm", &Plan::Step::kernel), 1);
  EXPECT_EQ(std::ranges::count(compiled.plan().steps, "layer_norm", &Plan::Step::kernel), 0);
}

TEST(KernelLowerings, AWeightedSumOfGatheredRowsIsOneStep) {
  Graph graph;
  const Value table = graph.param("table", Tensor::normal({7, 147}, 1)), rows = graph.input("rows", {2, 3}, DType::I64);
  graph.set_outputs({sum(graph.param("weights", Tensor::normal({1, 3, 1}, 2)) * gather(table, rows), {1})});
  const auto feeds = [](const std::vector<int64_t>& indices) { return Feeds{{"rows", Tensor(indices, {2, 3})}}; };
  const std::vector<Tensor> expected = run(Device::Reference, graph, feeds({0, 6, -1, 3, 3, -7}));
  for_each_target([&](Device device) {
    if (device != Device::Cpu) return;
    const CompiledGraph compiled = Session(device).compile(graph);
    EXPECT_EQ(compiled.plan().steps.back().kernel, "weighted rows");
    EXPECT_TRUE(close(compiled.run(feeds({0, 6, -1, 3, 3, -7})), expected, 1e-6));
    EXPECT_THROW(compiled.run(feeds({0, 1, 2, 3, 4, 7})), Error);
  });
}

/// Holds two layers and their gradients to `Reference`, and counts the steps that keep slopes.
int64_t check_two_layers(Activation kind, bool reads_hidden_too) {
  Graph graph;
  const Value hidden = matmul(graph.input("x", {257, 2}), graph.param("up", Tensor::normal({2, 256}, 1)));
  const Value loss = sum(sin(matmul(activation(kind, hidden), graph.param("down", Tensor::normal({256, 3}, 2, 0.1)))));
  graph.set_outputs({reads_hidden_too ? loss + mean(hidden) : loss});
  Graph step = grad_with_loss(graph, {"up", "down"});
  const Feeds feeds = seed_graph(step);
  const CompiledGraph compiled = Session(Device::Cpu).compile(step);
  EXPECT_TRUE(close(compiled.run(feeds), run(Device::Reference, step, feeds), 1e-4));
  return std::ranges::count_if(compiled.plan().steps,
                               [](const Plan::Step& planned) { return planned.kernel.ends_with("with slopes"); });
}

TEST(KernelLowerings, ACostlyActivationBetweenProductsKeepsItsSlopes) {
  for (const Activation kind : {Activation::Gelu, Activation::GeluTanh, Activation::Silu})
    EXPECT_EQ(check_two_layers(kind, false), 1);
  EXPECT_EQ(check_two_layers(Activation::Gelu, true), 0);
}

TEST(KernelLowerings, ALayerThatIsLargeEnoughToPairHasTheRightGradients) {
  Graph graph;
  const Value x = graph.param("x", Tensor::normal({208, 192}, 1)),
              w = graph.param("w", Tensor::normal({192, 240}, 2, 0.1));
  graph.set_outputs({sum(gelu(matmul(x, w)))});
  Graph step = grad_with_loss(graph, {"x", "w"});
  const Feeds feeds = seed_graph(step);
  EXPECT_TRUE(close(run(Device::Cpu, step, feeds), run(Device::Reference, step, feeds), 1e-4));
}

/// Two directions of a layer that is wide enough to pair, on rows of unequal lengths.
void check_recurrent_layer(decltype(lstm) layer, int64_t gates, int64_t rows) {
  constexpr int64_t kWidth = 144;
  Graph graph;
  const Values weights{graph.param("input", Tensor::normal({gates * kWidth, 2}, 1)),
                       graph.param("hidden", Tensor::normal({gates * kWidth, kWidth}, 2, 0.1))};
  const Value lengths = minimum(graph.iota({rows}, 0, DType::I32), 3);
  const Value y = layer(graph.input("x", {3, rows, 2}), weights, {.reverse_weights = weights, .lengths = lengths}).y;
  graph.set_outputs({sum(sin(y))});
  Graph step = grad_with_loss(graph, {"input", "hidden"});
  const Feeds feeds = seed_graph(step);
  EXPECT_TRUE(close(run(Session(Device::Cpu).with_threads(2), step, feeds), run(Device::Reference, step, feeds), 1e-4));
}

TEST(KernelLowerings, ARecurrentLayerThatIsLargeEnoughToPairHasTheRightGradients) {
  check_recurrent_layer(lstm, 4, 22);
  check_recurrent_layer(gru, 3, 23);
}

TEST(KernelLowerings, AdamAndTheGradientsNormHaveLoopsOfTheirOwn) {
  const Func model("layer", [](Graph& graph) {
    return matmul(graph.input("x", {3, 211}), graph.param("w", Tensor::normal({211, 213}, 1, 0.1)));
  });
  const Feeds batch{{"x", Tensor::normal({3, 211}, 2)}, {"y", Tensor::normal({3, 213}, 3)}};
  const std::pair<Optimizer, double> cases[] = {{AdamW{.lr = 0.1, .eps = 1e-3, .weight_decay = 0.3}, 0},
                                                {Adam{.lr = 0.1, .eps = 1e-3}, 0.5},
                                                {Adam{.lr = 0.1, .eps = 1e-3, .weight_decay = 0.3}, 0.5}};
  for (const auto& [optimizer, clip_norm] : cases) {
    const auto train = [&](Device device) {
      Trainer trainer(model, mse_loss("y"), optimizer, {.device = device, .clip_norm = clip_norm});
      for (int step = 0; step < 3; ++step) trainer.step(batch);
      return trainer;
    };
    const Tensor expected = train(Device::Reference).weights()[0].value.tensor;
    for_each_target([&](Device device) {
      if (device != Device::Cpu) return;
      Trainer trainer = train(device);
      EXPECT_TRUE(close(trainer.weights()[0].value.tensor, expected, 1e-5));
      const Plan plan = trainer.prepare(batch);
      for (const char* kernel : {"adam", "squared norm"})
        EXPECT_EQ(std::ranges::count(plan.steps, kernel, &Plan::Step::kernel), 1) << kernel;
    });
  }
}

/// Holds a convolution, a norm, an activation and their gradients to `Reference`. `kernels` must all be in the plan.
void check_normed_layer(bool is_by_group, Activation kind, bool reads_norm_too,
                        const std::vector<std::string>& kernels) {
  Graph graph;
  const Value x = conv(graph.input("x", {3, 4, 6, 5}), graph.param("w", Tensor::normal({12, 4, 3, 3}, 1, 0.2)));
  const Value gamma = graph.param("gamma", Shape{12}), beta = graph.param("beta", Shape{12});
  const Value z = is_by_group ? group_norm(x, gamma, beta, {.groups = 3}) : batch_norm_training(x, gamma, beta).y;
  const Value loss = sum(sin(activation(kind, z)));
  graph.set_outputs({reads_norm_too ? loss + sum(stop_gradient(z) * x) : loss});
  Graph step = grad_with_loss(graph, {"w", "gamma", "beta"});
  const Feeds feeds = seed_graph(step);
  const CompiledGraph compiled = Session(Device::Cpu).compile(step);
  EXPECT_TRUE(close(compiled.run(feeds), run(Device::Reference, step, feeds), 1e-4));
  for (const std::string& kernel : kernels)
    EXPECT_EQ(std::ranges::count(compiled.plan().steps, kernel, &Plan::Step::kernel), 1) << kernel;
}

TEST(KernelLowerings, ChannelNormsTakeTheirActivationsInBothPasses) {
  check_normed_layer(false, Activation::Relu, false, {"batch_norm+relu", "batch_norm_backward+relu"});
  check_normed_layer(true, Activation::Silu, false, {"group_norm+silu", "group_norm_backward+silu"});
  check_normed_layer(true, Activation::Gelu, true, {"group_norm", "group_norm_backward+gelu"});
  check_normed_layer(false, Activation::Tanh, false, {"batch_norm", "batch_norm_backward"});
}

/// Holds the gradients of a graph's one output to `Reference`, and counts the steps whose names begin with `kernel`.
int64_t count_in_step(const Graph& graph, const Names& trained, std::string_view kernel) {
  Graph step = grad_with_loss(graph, trained);
  const Feeds feeds = seed_graph(step);
  const CompiledGraph compiled = Session(Device::Cpu).compile(step);
  EXPECT_TRUE(close(compiled.run(feeds), run(Device::Reference, step, feeds), 1e-4));
  return std::ranges::count_if(compiled.plan().steps,
                               [&](const Plan::Step& each) { return each.kernel.starts_with(kernel); });
}

TEST(KernelLowerings, AGateMovesIntoTheFiltersThatFollow) {
  const auto convolutions = [](int64_t images, int64_t outputs, bool reads_gated_too) {
    Graph graph;
    const Value x = conv(graph.input("x", {images, 4, 6, 7}), graph.param("w", Tensor::normal({19, 4, 2, 2}, 1, 0.2)));
    const Value gated = x * sigmoid(mean(x, {2, 3}, {.keep_dims = true}) * 9);
    const Value loss = sum(sin(conv(gated, graph.param("projection", Tensor::normal({outputs, 19, 1, 1}, 2, 0.2)))));
    graph.set_outputs({reads_gated_too ? loss + sum(sin(gated)) : loss});
    return count_in_step(graph, {"w", "projection"}, "conv");
  };
  EXPECT_EQ(convolutions(3, 5, false), 2);
  EXPECT_EQ(convolutions(1, 5, false), 2);
  EXPECT_EQ(convolutions(3, 11, false), 5) << "the filters are too large beside an image";
  EXPECT_EQ(convolutions(3, 5, true), 5);
}

TEST(KernelLowerings, RepeatedPixelsNeedNoScatter) {
  const auto scatters = [](const Ints& sizes) {
    Graph graph;
    const Value x = conv(graph.input("x", {2, 4, 4, 5}), graph.param("w", Tensor::normal({9, 4, 2, 2}, 1, 0.2)));
    const Value large = resize(x, sizes, {.mode = ResizeMode::Nearest});
    graph.set_outputs({sum(sin(conv(large, graph.param("next", Tensor::normal({3, 9, 2, 2}, 2, 0.2))))) + sum(x * x)});
    return count_in_step(graph, {"w"}, "scatter");
  };
  EXPECT_EQ(scatters({6, 12}), 0);
  EXPECT_EQ(scatters({15, 20}), 0);  // too many terms for one sum
  EXPECT_EQ(scatters({6, 7}), 1);
  EXPECT_EQ(scatters({51, 4}), 1);
}

TEST(KernelLowerings, ANormAndABackwardOpEachRunAlone) {
  Graph graph;
  const Value x = conv(graph.input("x", {3, 4, 6, 5}), graph.param("w", Tensor::normal({12, 4, 3, 3}, 1, 0.2)));
  const Value gamma = graph.param("gamma", Shape{12}), dy = graph.input("dy", x.shape());
  graph.set_outputs({group_norm(x, gamma, {}, {.groups = 3}), group_norm_backward_input(x, gamma, dy, {.groups = 4}),
                     group_norm_backward_gamma(x, gamma, dy, {.groups = 6})});
  const Feeds feeds = seed_graph(graph);
  EXPECT_TRUE(close(run(Device::Cpu, graph, feeds), run(Device::Reference, graph, feeds), 1e-4));
}

TEST(KernelLowerings, AGroupNormWithNoConvolutionAboutKeepsItsActivation) {
  Graph graph;
  const Value x = graph.input("x", {2, 6, 5, 7});
  graph.set_outputs({sum(sin(silu(group_norm(x, graph.param("gamma", Shape{6}), {}, {.groups = 2}))))});
  Graph step = grad_with_loss(graph, {"x", "gamma"});
  const Feeds feeds = seed_graph(step);
  EXPECT_TRUE(close(run(Device::Cpu, step, feeds), run(Device::Reference, step, feeds), 1e-4));
}

}  // namespace
}  // namespace cotan::testing
