// Attention over a cache and sampling on the CPU, at the sizes and the edges that the conformance table leaves out.
#include <fmt/format.h>
#include <algorithm>
#include <cmath>
#include <cstring>

#include "ops/cached_attention.h"
#include "ops/sampling.h"
#include "support/allocations.h"
#include "support/testing.h"

namespace cotan::testing {
namespace {

using Lengths = std::vector<int32_t>;

/// Of a warm run into the caller's tensors.
int64_t allocations_of(const CompiledGraph& compiled, const Feeds& feeds) {
  const std::vector<Tensor> outputs = compiled.run(feeds);
  compiled.run(feeds, outputs);
  const int64_t before = allocation_count();
  compiled.run(feeds, outputs);
  return allocation_count() - before;
}

/// The devices that have kernels of their own for attention over a cache.
void for_each_claimer(const std::function<void(Device)>& body) {
  for_each_target([&](Device device) {
    if (device == Device::Cpu || device == Device::Cuda || (device == Device::Gpu && is_affordable(device)))
      body(device);
  });
}

struct Layer {
  int64_t heads = 6, key_heads = 2, depth = 16, rotated = depth, capacity = 250, places = 1;
  DType cache_type = DType::F32;
  CachedAttentionAttributes options{.scale = 0.25};

  /// q, k and v are slices of one input, as they are of one product.
  CachedAttentionResults apply(const Value& cache) const {
    Graph& graph = cache.graph();
    const int64_t rows = cache.shape()[0];
    const Values qkv =
        split(graph.input("qkv", {rows, places, heads + 2 * key_heads, depth}), {heads, key_heads, key_heads}, 2);
    const Value angles = rotated > 0 ? graph.input("angles", {rows, places, rotated / 2}) : Value();
    return cached_attention(
        {cache, qkv[0], qkv[1], qkv[2], graph.input("starts", {rows}, DType::I32),
         graph.input("counts", {rows}, DType::I32), angles ? cos(angles) : Value(), angles ? sin(angles) : Value()},
        options);
  }

  /// It holds NaN past each row's start.
  Tensor cache(const Lengths& starts) const {
    const Tensor numbers = Tensor::normal({std::ssize(starts), 2, key_heads, capacity, depth}, 7);
    const std::span<float> data = numbers.mutable_data<float>();
    for (int64_t i = 0; i < std::ssize(data); ++i)
      if (i / depth % capacity >= starts[i / (2 * key_heads * capacity * depth)]) data[i] = NAN;
    return numbers.cast(cache_type);
  }
};

Feeds feeds_for(Graph& graph, const Lengths& starts, const Lengths& counts) {
  Feeds feeds = seed_graph(graph);
  feeds.push_back({"starts", Tensor(starts, {std::ssize(starts)})});
  feeds.push_back({"counts", Tensor(counts, {std::ssize(counts)})});
  return feeds;
}

/// Holds the kernel to the decomposition, in place and not, and on one thread and several.
void check(const Layer& layer, const Lengths& starts, const Lengths& counts) {
  SCOPED_TRACE(fmt::format("{}/{} heads of {} in {}, {} places", layer.heads, layer.key_heads, layer.depth,
                           to_string(layer.cache_type), layer.places));
  const Tensor before = layer.cache(starts);
  Graph copying, updating;
  const auto [cache, y] = layer.apply(copying.param("cache", before));
  copying.set_outputs({y, cache});
  const Value parameter = updating.param("cache", before);
  const CachedAttentionResults updated = layer.apply(parameter);
  updating.update(parameter, updated.cache);
  updating.set_outputs({updated.y});

  const Feeds feeds = feeds_for(copying, starts, counts);
  const std::vector<Tensor> expected = run(Device::Reference, copying, feeds);
  // A rotated key may round the other way.
  const double rounding = layer.cache_type == DType::F32 ? 1e-5 : layer.cache_type == DType::F16 ? 0x1p-8 : 0x1p-5;
  for_each_claimer([&](Device device) {
    const std::vector<Tensor> copied = run(Session(device).with_threads(1), copying, feeds);
    EXPECT_TRUE(close(copied[0], expected[0], std::max(1e-5, rounding / 16)));
    EXPECT_TRUE(holds(copied[1], expected[1].to_vector<double>(), rounding));
    const CompiledGraph compiled = Session(device).with_threads(3).compile(updating);
    for (int round = 0; round < 2; ++round) EXPECT_TRUE(close(compiled.run(feeds)[0], copied[0], 1e-5));
    const Tensor written = compiled.param("cache").to(Device::Cpu);
    EXPECT_EQ(std::memcmp(written.raw(), copied[1].to(Device::Cpu).raw(), before.byte_count()), 0);
  });
}

TEST(CachedAttention, DecodesWithEveryGroupHeadSizeAndType) {
  check({.heads = 1, .key_heads = 1, .depth = 256, .capacity = 140, .cache_type = DType::BF16}, {133}, {1});
  check({.heads = 4, .key_heads = 2, .depth = 80, .rotated = 32, .cache_type = DType::F16}, {249}, {1});
  check({.heads = 3, .key_heads = 1, .depth = 64, .cache_type = DType::F16}, {200, 0}, {1, 1});
  check({.heads = 8, .key_heads = 2, .depth = 96, .rotated = 0, .capacity = 70}, {64, 9}, {1, 0});
  check({.heads = 7, .key_heads = 1, .depth = 22, .cache_type = DType::F16}, {230}, {1});
}

TEST(CachedAttention, SplitsLongCaches) {
  check({.heads = 5, .key_heads = 1, .depth = 128, .capacity = 2300, .cache_type = DType::F16}, {2299}, {1});
  check({.heads = 2, .depth = 64, .capacity = 700, .options = {.scale = 0.1, .window = 300}}, {127, 128, 650},
        {1, 1, 1});
}

TEST(CachedAttention, TakesPromptsOfUnequalLengths) {
  check({.key_heads = 1, .places = 50, .cache_type = DType::F16}, {0, 170}, {50, 23});
  check({.heads = 1, .key_heads = 1, .depth = 128, .capacity = 140, .places = 135}, {2}, {135});
  check({.heads = 2, .depth = 22, .rotated = 10, .places = 70, .cache_type = DType::BF16}, {90}, {69});
  check({.heads = 2, .places = 16}, {3, 120}, {2, 3});  // few enough to stream
}

TEST(CachedAttention, HasWindowsCapsAndInterleavedPairs) {
  for (const int64_t window : {1, 7, 110}) {
    const CachedAttentionAttributes options{.scale = 0.5, .window = window, .cap = 2, .interleaved = true};
    check({.depth = 40, .rotated = 38, .options = options}, {180}, {1});
    check({.key_heads = 1, .depth = 8, .places = 30, .options = options}, {0, 180}, {30, 30});
  }
}

TEST(CachedAttention, TokensOutsideTheCacheArePadding) {
  const Lengths starts{-3, 17, 20, INT32_MAX, INT32_MIN, INT32_MIN, 5, 5};
  const Lengths counts{9, 9, 9, INT32_MAX, INT32_MAX, -1, INT32_MIN, INT32_MAX};
  for (const int64_t places : {1, 19}) check({.depth = 4, .capacity = 20, .places = places}, starts, counts);
}

TEST(CachedAttention, AStepIsOneCallThatKeepsTheCacheWhereItIsUnderEveryPolicy) {
  using enum PrecisionPolicy;
  const Layer layer{.rotated = 0, .capacity = 8192, .cache_type = DType::F16};
  Graph graph;
  const Value parameter = graph.param("cache", layer.cache({300}));
  const auto [cache, y] = layer.apply(parameter);
  graph.update(parameter, cache);
  graph.set_outputs({y});
  const Feeds feeds = feeds_for(graph, {300}, {1});
  for (const PrecisionPolicy policy : {AlwaysF32, AutoMixed, AutoMixedBf16}) {
    const CompiledGraph compiled = Session(Device::Cpu).with_policy(policy).with_threads(2).compile(graph);
    const Plan plan = compiled.plan();
    ASSERT_EQ(plan.steps.size(), 1);
    EXPECT_EQ(plan.steps[0].results[0], parameter.type());
    EXPECT_LT(plan.arena_bytes, parameter.type().byte_count() / 4);
    EXPECT_EQ(allocations_of(compiled, feeds), 0);
    EXPECT_TRUE(holds(compiled.run(feeds)[0], compiled.run(feeds)[0].to_vector<double>()));
  }
}

using Settings = std::array<float, kSampleSettings>;

Graph sampler(const Shape& logits) {
  Graph graph;
  graph.set_outputs(
      {sample(graph.input("logits", logits), graph.input("settings", Shape{logits[0], kSampleSettings}))});
  return graph;
}

void expect_token(const std::vector<float>& logits, const Settings& settings, int32_t token) {
  const Shape shape{1, std::ssize(logits)};
  const Feeds feeds{{"logits", Tensor(logits, shape)},
                    {"settings", Tensor(std::vector(settings.begin(), settings.end()), {1, kSampleSettings})}};
  for_each_device([&](Device device) { EXPECT_EQ(run(device, sampler(shape), feeds)[0].item<int32_t>(), token); });
}

TEST(Sample, KeepsItsRulesAtTheEdges) {
  constexpr float kLast = 1 - 0x1p-24f;
  expect_token({1, 3, 3, 2, 0}, {0, 0, 1, 0, kLast}, 1);
  expect_token({1, 3, 3, 2, 0}, {1, 1, 1, 0, kLast}, 2);  // equal logits share their fate
  expect_token({1, 3, 3, 2, 0}, {1, 0, 0, 0, kLast}, 2);
  expect_token({1, 3, 3, 2, 0}, {1, 0, 1, 7, 0}, 1);
  expect_token({1, 3, 3, 2, 0}, {1e-30f, 9, 0.9f, 0, 0.6f}, 2);
  expect_token({-INFINITY, 0, 0, 0, -INFINITY}, {1, 4, 1, 0, 0}, 1);
  expect_token({-INFINITY, 0, 0, 0, -INFINITY}, {1, 4, 1, 0, 1}, 3);
  expect_token({1, 2, NAN, 3, 0}, {0, 0, 1, 0, 0}, -1);
  expect_token({1, 2, INFINITY, 3, 0}, {1, 0, 1, 0, 0}, -1);
  expect_token(std::vector<float>(5, -INFINITY), {1, 0, 1, 0, 0}, -1);
}

TEST(Sample, AllocatesNothingAndSharesRowsAmongThreads) {
  constexpr int64_t kRows = 5;
  const Graph graph = sampler({kRows, 9001});
  std::vector<float> settings;
  for (int64_t row = 0; row < kRows; ++row) settings.insert(settings.end(), {0.8f, 40, 0.9f, 0, 0.19f * row});
  const Feeds feeds{{"logits", Tensor::normal({kRows, 9001}, 1, 3)},
                    {"settings", Tensor(settings, {kRows, kSampleSettings})}};
  const CompiledGraph compiled = Session(Device::Cpu).with_threads(2).compile(graph);
  const std::vector<Tensor> tokens = compiled.run(feeds);
  EXPECT_EQ(allocations_of(compiled, feeds), 0);
  EXPECT_TRUE(close(tokens, run(Device::Reference, graph, feeds)));
}

TEST(Generation, EveryBackendCanLowerBothOps) {
  const Layer layer{.places = 3, .cache_type = DType::F16, .options = {.scale = 1, .window = 4, .cap = 3}};
  Graph graph;
  const auto [cache, y] = layer.apply(graph.param("cache", layer.cache({0})));
  graph.set_outputs({cache, y});
  for (const Device device : {Device::Cuda, Device::Gpu, Device::Mlx, Device::Ane}) {
    EXPECT_TRUE(supports_graph(device, graph)) << to_string(device);
    EXPECT_TRUE(supports_graph(device, sampler({2, 1000}))) << to_string(device);
  }
}

}  // namespace
}  // namespace cotan::testing
