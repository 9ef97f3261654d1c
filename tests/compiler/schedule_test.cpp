// Views, fusion, ordering and the memory plan, as data.
#include "compiler/schedule.h"

#include <gtest/gtest.h>

#include "compiler/rewrites.h"
#include "ops/op.h"
#include "transforms/differentiate.h"
#include "transforms/passes.h"

namespace cotan {
namespace {

using Names = std::vector<std::string>;

/// Like a GPU: it fuses all that it is offered, and its matmul takes strides.
class TestTarget : public Target {
 public:
  bool fuses(const Graph&, const Node&) const override { return true; }
  bool reads_in_place(const Graph&, const Node& node, size_t, const View&) const override {
    return node.kind == OpKind::MatMul;
  }
  bool takes_epilogue(const Graph&, const Node& node) const override {
    return node.kind == OpKind::MatMul || node.kind == OpKind::Conv;
  }
  bool may_overwrite(const Graph&, const Node& node, size_t operand) const override {
    return node.kind == OpKind::Scatter && operand == 0;
  }
  bool may_omit(const Graph&, const Node&, size_t) const override { return false; }
};

bool stays_whole(const Graph&, const Node& node) {
  return op_of(node).op_class == OpClass::Elementwise || node.kind == OpKind::MaxPool ||
         node.kind == OpKind::MaxPoolBackward || node.kind == OpKind::BatchNorm ||
         node.kind == OpKind::BatchNormBackward;
}

struct Scheduled {
  explicit Scheduled(const Graph& source)
      : graph(split_long_reductions(
            fold_channel_scales(orient_products(to_channels_last(simplify(decompose(source, stays_whole))))))),
        schedule(make_schedule(graph, TestTarget())) {}

  /// For each step: its call's op, with a "+" if it has an epilogue, or else "kernel", "copy" or "fill".
  Names steps() const {
    Names names;
    for (const Step& step : schedule.steps) {
      const std::string summary = step.kernel ? summarize(*step.kernel) : "";
      names.push_back(step.call                                ? to_string(step.call->kind) + (step.kernel ? "+" : "")
                      : summary == "copy" || summary == "fill" ? summary
                                                               : "kernel");
    }
    return names;
  }
  int64_t count(const std::string& name) const { return std::ranges::count(steps(), name); }

  Graph graph;
  ScheduledGraph schedule;
};

Scheduled scheduled(Graph& graph, const Values& outputs) {
  graph.set_outputs(outputs);
  return Scheduled(graph);
}

TEST(Views, ReshapeKeepsStridesWhereItCan) {
  const View swapped{{4, 6, 8}, {8, 32, 1}};
  EXPECT_EQ(reshaped(swapped, {2, 2, 1, 6, 4, 2}), (View{{2, 2, 1, 6, 4, 2}, {16, 8, 0, 32, 2, 1}}));
  EXPECT_FALSE(reshaped(swapped, {24, 8}));
  EXPECT_EQ(coalesced(View{{2, 3, 1, 4}, {0, 0, 0, 1}, 5}), (View{{6, 4}, {0, 1}, 5}));
}

TEST(Views, BecomeStridesOfLoadsAndMatmuls) {
  Graph g;
  const Value x = g.input("x", {6, 8}), y = g.input("y", {12, 8});
  const Value rows = reverse(slice(y, 0, {.step = 2}), {1});
  EXPECT_EQ(scheduled(g, {transpose(x) * transpose(rows)}).steps(), Names{"kernel"});
  EXPECT_EQ(scheduled(g, {matmul(transpose(x), rows)}).steps(), Names{"matmul"});
}

TEST(Views, ConcatAndPadAreStridedStores) {
  Graph g;
  const Value x = g.input("x", {6, 8});
  const Scheduled joined = scheduled(g, {concat({exp(x), tanh(x)}, 1)});
  EXPECT_EQ(joined.steps(), (Names{"kernel", "kernel"}));
  EXPECT_EQ(joined.schedule.arena_bytes, 0);
  const Scheduled padded = scheduled(g, {pad(exp(x), {1, 0}, {0, 2})});
  EXPECT_EQ(padded.count("fill"), 2);
  EXPECT_EQ(padded.schedule.arena_bytes, 0);
}

TEST(Fusion, SoftmaxIsTheKernelThatTheHeaderShows) {
  Graph g;
  const Value x = g.input("x", {64, 100}), e = exp(x - reduce_max(x, {1}, {.keep_dims = true}));
  const Scheduled softmax = scheduled(g, {e / sum(e, {1}, {.keep_dims = true})});
  ASSERT_EQ(softmax.steps(), Names{"kernel"});
  EXPECT_EQ(summarize(*softmax.schedule.steps[0].kernel), "reduce_max+sub+exp+reduce_sum+div");
  EXPECT_EQ(softmax.schedule.steps[0].kernel->accesses.size(), 2);
}

TEST(Fusion, DecomposedNormsAreOnePassEachWay) {
  Graph g;
  const Value x = g.input("x", {4, 16, 32}), dy = g.input("dy", {4, 16, 32});
  const Value gamma = g.input("gamma", {32}), beta = g.input("beta", {32}), scale = g.input("scale", {4, 1, 32});
  EXPECT_EQ(scheduled(g, {layer_norm(x + dy, gamma, beta)}).steps(), Names{"kernel"});
  const Scheduled backward =
      scheduled(g, {layer_norm_backward_input(x, gamma, dy), layer_norm_backward_gamma(x, gamma, dy),
                    layer_norm_backward_beta(x, gamma, dy)});
  EXPECT_EQ(backward.steps(), Names{"kernel"});
  const AdaNormGradients adaptive = ada_layer_norm_backward(x, scale, scale, dy);
  const Scheduled batched = scheduled(g, {adaptive.dx, adaptive.dscale, adaptive.dshift});
  EXPECT_EQ(batched.schedule.steps.back().kernel->batch_count(), 4);
  EXPECT_LE(batched.schedule.steps.size(), 2);  // 1 + scale may have a step of its own
}

TEST(Fusion, ABiasGradientSharesThePassThatMakesIt) {
  Graph g;
  const Value dx = relu_backward(g.input("y", {64, 32}), g.input("dy", {64, 32}));
  EXPECT_EQ(scheduled(g, {matmul(dx, g.input("w", {32, 8})), sum(dx, {0})}).steps(), (Names{"kernel", "matmul"}));
}

TEST(Fusion, GathersAreLoads) {
  Graph g;
  const Value rows = gather(g.input("table", {50, 16}), g.input("ids", {2, 8}, DType::I64));
  EXPECT_EQ(scheduled(g, {rms_norm(rows + g.input("positions", {8, 16}), {})}).steps(), Names{"kernel"});
}

TEST(Fusion, AnEpilogueFollowsTheLaterOfTwoProducts) {
  Graph g;
  const Value x = g.input("x", {2, 5, 8}), first = matmul(x, g.input("a", {8, 4}));
  const Scheduled both = scheduled(g, {gelu(first + matmul(x, g.input("b", {8, 4})) + g.input("bias", {4}))});
  ASSERT_EQ(both.steps(), (Names{"matmul", "matmul+"}));
  EXPECT_EQ(both.schedule.steps[1].kernel->column_count(), 4);
  EXPECT_FALSE(both.schedule.steps[1].keeps_result);
}

TEST(Fusion, NeverClosesACycleThroughACall) {
  Graph g;
  const Value x = exp(g.input("x", {8, 8}));
  EXPECT_EQ(scheduled(g, {x + cumsum(x)}).steps(), (Names{"kernel", to_string(OpKind::CumSum), "kernel"}));
}

TEST(Fusion, OneLongRowBecomesMany) {
  Graph g;
  const Value x = g.input("x", {1 << 20});
  const Scheduled total = scheduled(g, {sum(x * x)});
  ASSERT_EQ(total.steps(), (Names{"kernel", "kernel"}));
  EXPECT_EQ(total.schedule.steps[0].kernel->row_count(), 512);
}

TEST(Fusion, ALongChainNeedsNeitherRecursionNorQuadraticTime) {
  Graph g;
  Value x = g.input("x", {16});
  for (int link = 0; link < 30000; ++link) x = sin(x);
  g.set_outputs({x});
  const ScheduledGraph schedule = make_schedule(g, TestTarget());
  EXPECT_LT(schedule.steps.size(), 500);
  EXPECT_EQ(schedule.arena_bytes, 0);
}

/// Two convolutions with all that goes between them in a residual network.
Value residual_block(Graph& g, const Value& x) {
  const Value first = conv2d(x, g.param("w1", {8, 3, 3, 3}), g.param("b1", {8}), {.padding = {1}});
  const Value pooled =
      maxpool2d(relu(batch_norm_training(first, g.param("gamma", {8}), g.param("beta", {8})).y), {.window = {2}});
  const Value wider = concat({pooled, slice(pad(pooled, {0, 0, 1, 0}, {0, 0, 0, 0}), 2, {0, 4})}, 1);
  return mean(relu(conv2d(wider, g.param("w2", {8, 16, 1, 1})) + pooled), {2, 3});
}

bool transposes_an_image(const Step& step) {
  if (!step.kernel || step.kernel->column_count() == 1) return false;
  const int last = step.kernel->domain.rank() - 1;
  return std::ranges::any_of(step.kernel->accesses, [&](const Access& access) { return access.strides[last] > 1; });
}

TEST(Layout, ANetworkConvertsOnlyItsInputForwardAndBackward) {
  Graph g;
  const Value y = residual_block(g, g.input("x", {2, 3, 8, 8}));
  Values weights;
  for (const Graph::Param& param : g.params()) weights.push_back(g.value(param.id));
  for (const Values& outputs : {Values{y}, append_gradients(y, g.input("dy", y.shape()), weights)}) {
    const Scheduled network = scheduled(g, outputs);
    EXPECT_EQ(std::ranges::count_if(network.schedule.steps, transposes_an_image), 1);
    for (const Step& step : network.schedule.steps)
      if (const auto* window = step.call ? find_attributes<WindowAttributes>(*step.call) : nullptr) {
        EXPECT_TRUE(window->channels_last);
      }
  }
}

TEST(Layout, ChannelsStayLastThroughRepeatedPixelsAndAModelsOwnTransposes) {
  Graph g;
  const Value w = g.input("w", {4, 4, 3, 3}), bias = g.input("bias", {4}), scale = g.input("scale", {4, 1, 1});
  const Value small = conv2d(g.input("x", {2, 4, 6, 6}), w, bias);
  const Value repeated = reshape(broadcast_to(reshape(small, {2, 4, 4, 1, 4, 1}), {2, 4, 4, 2, 4, 2}), {2, 4, 8, 8});
  const Value pixels = transpose(conv2d(tanh(repeated), w, bias), {0, 2, 3, 1});
  const Value y = mean(conv2d(transpose(matmul(pixels, g.input("mix", {4, 4})), {0, 3, 1, 2}) * scale, w), {2, 3});
  const Scheduled backward = scheduled(g, append_gradients(y, g.input("dy", y.shape()), {bias, scale}));
  EXPECT_EQ(std::ranges::count_if(backward.schedule.steps, transposes_an_image), 1);
  for (const Step& step : backward.schedule.steps) EXPECT_FALSE(step.kernel && step.kernel->has(Opcode::ReduceRow));
}

TEST(Layout, GradientsBehindAMaxPoolAreTakenOnThePooledImage) {
  Graph g;
  const Value bias = g.input("bias", {4}), x = g.input("x", {2, 4, 8, 8});
  const Value y = maxpool2d(relu(conv2d(x, g.input("w", {4, 4, 1, 1}), bias)), {.window = {2}});
  const Scheduled backward = scheduled(g, append_gradients(y, g.input("dy", y.shape()), {x, bias}));
  const auto reduces = [](const Step& step) { return step.kernel && step.kernel->has(Opcode::ReduceColumn); };
  const Kernel& kernel = *std::ranges::find_if(backward.schedule.steps, reduces)->kernel;
  EXPECT_EQ(summarize(kernel), "relu_backward+reduce_sum");
  EXPECT_EQ(kernel.domain.element_count(), y.shape().element_count());
}

TEST(Layout, FrozenBatchNormFoldsIntoTheWeights) {
  Graph g;
  const Value y = conv2d(g.input("x", {1, 4, 6, 6}), g.param("w", {8, 4, 3, 3}));
  const Value gamma = g.param("gamma", {8});
  g.set_outputs({relu(batch_norm(y, gamma, g.param("beta", {8}), g.param("mean", {8}), g.param("variance", {8})))});
  const auto epilogue = [&] {
    const Scheduled network(g);
    return summarize(*std::ranges::find_if(network.schedule.steps, &Step::call)->kernel);
  };
  EXPECT_EQ(epilogue(), "add+relu");
  g.update(gamma, gamma * 2);
  EXPECT_EQ(epilogue(), "sub+mul+add+relu");
}

TEST(MemoryPlan, AChainOfCallsAlternatesBetweenTwoBuffers) {
  Graph g;
  Value x = g.input("x", {64, 64});
  const Value w = g.input("w", {64, 64});
  for (int layer = 0; layer < 8; ++layer) x = tanh(matmul(x, w));
  EXPECT_EQ(scheduled(g, {x}).schedule.arena_bytes, 2 * x.type().byte_count());
}

TEST(MemoryPlan, EachGradientIsAppliedInPlaceAndAtOnce) {
  constexpr int kLayers = 6;
  Graph g;
  Value x = g.input("x", {2, 256});
  Values weights;
  for (int layer = 0; layer < kLayers; ++layer)
    x = tanh(matmul(x, transpose(weights.emplace_back(g.param("w" + std::to_string(layer), {256, 256})))));
  const Values gradients = append_gradients(x, g.input("dy", x.shape()), weights);
  for (int layer = 0; layer < kLayers; ++layer) {
    const Value& w = weights[layer];
    const Value m = g.param("m" + std::to_string(layer), w.shape()),
                v = g.param("v" + std::to_string(layer), w.shape());
    const Value new_m = m * 0.9 + gradients[layer] * 0.1, new_v = v * 0.99 + gradients[layer] * gradients[layer] * 0.01;
    g.update(m, new_m);
    g.update(v, new_v);
    g.update(w, w * 0.999 - new_m / (sqrt(new_v) + 1e-8) * 0.01);
  }
  const Scheduled step = scheduled(g, {x});
  EXPECT_EQ(step.count("copy"), 0);
  EXPECT_EQ(step.schedule.steps.size(), step.count("matmul+"));
  EXPECT_LT(step.schedule.arena_bytes, weights[0].type().byte_count() * 1.2);
}

TEST(MemoryPlan, TheBackwardPassOfAClipKeepsOnlyItsResult) {
  Graph g;
  const Value x = g.input("x", {8, 8}), y = clip(matmul(x, g.input("w", {8, 8})), 0, 6), z = cumsum(y);
  const Scheduled step = scheduled(g, {z, append_gradients(z, z, {x})[0]});
  EXPECT_FALSE(step.schedule.steps[0].keeps_result);
  EXPECT_EQ(step.schedule.steps[0].writes().size(), 2);
}

TEST(MemoryPlan, ASwapGoesThroughTheArena) {
  Graph g;
  const Value a = g.param("a", {64}), b = g.param("b", {64});
  g.update(a, b);
  g.update(b, a);
  const Scheduled swap = scheduled(g, {});
  EXPECT_EQ(swap.steps(), (Names{"copy", "copy", "copy"}));
  EXPECT_EQ(swap.schedule.arena_bytes, a.type().byte_count());
}

TEST(MemoryPlan, ABarrierHoldsBackWhatWouldOtherwiseRunAtOnce) {
  const auto steps = [](bool has_barrier) {
    Graph g;
    const Value x = g.input("x", {64, 64}), first = exp(x), late = matmul(cumsum(first), x);
    const Value again = exp(has_barrier ? emit(OpKind::Barrier, {x, late}) : x);
    return scheduled(g, {late, tanh(again)}).steps();
  };
  const std::string scan = to_string(OpKind::CumSum);
  EXPECT_EQ(steps(false), (Names{"kernel", scan, "matmul"}));
  EXPECT_EQ(steps(true), (Names{"kernel", scan, "matmul", "kernel"}));
}

}  // namespace
}  // namespace cotan
