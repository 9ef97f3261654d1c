// Attention's tiled kernels, forward and backward. A small binding leaves no room for the decomposition's scores.
#include "backends/webgpu/on_an_adapter.h"
#include "backends/webgpu/queue.h"

namespace cotan::webgpu {
namespace {

using namespace cotan::testing;

struct Case {
  Shape q, k;
  int64_t value_depth;
  std::function<AttentionOptions(Graph&)> options;
  Names wrt = {"q", "k", "v"};
  DType dtype = DType::F32;
};

::testing::AssertionResult is_right_in_tiles(const Case& row, double tolerance = 1e-4) {
  const Graph forward = graph_of([&](Graph& g) -> Values {
    return {attention(g.input("q", row.q, row.dtype), g.input("k", row.k, row.dtype),
                      g.input("v", row.k.with(3, row.value_depth), row.dtype), AttentionLayout::BSHD, row.options(g))};
  });
  const Graph graph = grad_with_loss(forward, row.wrt);
  const Plan plan = Session(Device::Gpu).compile(graph).plan();
  if (std::ranges::count(plan.steps, "attention_backward", &Plan::Step::kernel) != 1)
    return ::testing::AssertionFailure() << "it was decomposed";
  return matches_cpu(graph, {}, tolerance);
}

/// With room for a mask, a bias and dropout at once.
Abilities with_small_bindings() { return {.binding_bytes = 64 << 10, .bindings = 10, .has_f16 = true}; }

AttentionOptions causal(Graph&) { return {.causal = true}; }

TEST_F(OnAnAdapter, CausalAttentionWithGroupedHeadsHoldsNoScores) {
  const ScopedAbilities poor({.binding_bytes = 64 << 10});
  EXPECT_TRUE(is_right_in_tiles({{1, 70, 4, 8}, {1, 150, 2, 8}, 12, causal}));
}

TEST_F(OnAnAdapter, AttentionWithAMaskAndABiasGivesZerosWhereAllIsHidden) {
  const ScopedAbilities poor(with_small_bindings());
  const Graph graph = graph_of([](Graph& g) -> Values {
    const Value has_keys = g.iota({1, 1, 37, 1}, 2, DType::I32) > 0;
    return {attention(
        g.input("q", {2, 37, 4, 8}), g.input("k", {2, 150, 2, 8}), g.input("v", {2, 150, 2, 12}), AttentionLayout::BSHD,
        {.mask = (g.input("mask", {2, 1, 1, 150}) > 0) & has_keys, .bias = g.input("bias", {4, 1, 150})})};
  });
  EXPECT_TRUE(matches_cpu(graph, {}, 1e-5));
}

TEST_F(OnAnAdapter, AttentionTakesAWindowAMaskABiasAndDropoutAtOnce) {
  if (!is_named(Device::Gpu)) GTEST_SKIP() << "its shaders are slow to compile";
  const ScopedAbilities poor(with_small_bindings());
  const auto options = [](Graph& g) {
    const Value has_keys = g.iota({1, 1, 70, 1}, 2, DType::I32) > 0;
    return AttentionOptions{.window = 40,
                            .mask = (g.input("mask", {2, 1, 1, 67}) > 0) & has_keys,
                            .bias = g.input("bias", {2, 70, 67}),
                            .dropout = 0.3,
                            .dropout_key = g.constant(Tensor(std::vector<uint32_t>{12345, 4000000000}, {2}))};
  };
  EXPECT_TRUE(is_right_in_tiles({{2, 70, 2, 6}, {2, 67, 1, 6}, 5, options, {"q", "k", "v", "bias"}}));
}

TEST_F(OnAnAdapter, AttentionsBiasHasItsGradientHoweverItIsBroadcast) {
  if (!is_named(Device::Gpu)) GTEST_SKIP() << "it compiles many shaders";
  const ScopedAbilities poor(with_small_bindings());
  for (const Shape& bias : {Shape{2, 1, 1, 67}, {1, 2, 1, 67}, {2, 1, 70, 67}}) {
    const auto options = [&](Graph& g) { return AttentionOptions{.causal = true, .bias = g.input("bias", bias)}; };
    EXPECT_TRUE(is_right_in_tiles({{2, 70, 2, 20}, {2, 67, 2, 20}, 4, options, {"bias"}})) << to_string(bias);
  }
}

TEST_F(OnAnAdapter, AttentionTakesDeepHeadsAnd16BitFloats) {
  if (!is_named(Device::Gpu)) GTEST_SKIP() << "it compiles many shaders";
  const ScopedAbilities poor({.binding_bytes = 256 << 10, .has_f16 = true});
  EXPECT_TRUE(is_right_in_tiles({{1, 255, 1, 132}, {1, 260, 1, 132}, 200, causal}));
  EXPECT_TRUE(is_right_in_tiles({{1, 200, 2, 16}, {1, 200, 2, 16}, 7, causal, {"q", "k", "v"}, DType::F16}, 0x1p-8));
}

TEST_F(OnAnAdapter, LongAttentionTrainsInLittleMemory) {
  if (!is_affordable(Device::Gpu) || abilities_of(Device::Gpu).is_emulated) GTEST_SKIP() << "it needs a real GPU";
  const Graph forward = graph_of([](Graph& g) -> Values {
    const Values parts = split(g.input("qkv", {1, 3, 11700, 8}), {1, 1, 1}, 1);
    return {attention(parts[0], parts[1], parts[2], AttentionLayout::BHSD, MaskKind::Causal)};
  });
  const Graph graph = grad_with_loss(forward, {"qkv"});
  EXPECT_LT(Session(Device::Gpu).compile(graph).plan().arena_bytes, 16 << 20);
  EXPECT_TRUE(matches_cpu(graph));
}

}  // namespace
}  // namespace cotan::webgpu
