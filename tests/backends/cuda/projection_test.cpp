// The products of a decoder's layers: few rows as projections, and more on 16-bit weights as they are stored.
#include <cmath>

#include "backends/cuda/nvrtc.h"
#include "backends/cuda/on_a_card.h"
#include "backends/cuda/rewrites.h"
#include "compiler/hoisting.h"
#include "compiler/pipeline.h"
#include "ops/cached_attention.h"
#include "ops/sampling.h"
#include "support/cuda.h"

namespace cotan::cuda {
namespace {

using namespace cotan::testing;

const CardFacts kT4{"T4", 75, 40, 64 << 10}, kA10{"A10", 86, 72, 99 << 10}, kH100{"H100", 90, 132, 227 << 10};

/// One layer of a decoder, between its embedding and its tied head.
struct Decoder {
  std::variant<DType, BlockFormat> storage = DType::BF16;
  int64_t rows = 1, width = 256, hidden = 288, vocabulary = 302;
  int64_t heads = 4, key_heads = 1, depth = 64;
  Activation gate = Activation::Silu;
  bool has_biases = false;

  Value matrix(Graph& graph, int64_t outputs, int64_t inputs) const {
    const size_t seed = graph.params().size();
    const Tensor floats = Tensor::normal({outputs, inputs}, seed, 1 / std::sqrt(inputs));
    const auto* format = std::get_if<BlockFormat>(&storage);
    return graph.param(std::to_string(seed),
                       format ? quantize(floats, *format) : floats.cast(std::get<DType>(storage)));
  }
  Value times(const Value& x, const Value& matrix) const {
    const auto* format = std::get_if<BlockFormat>(&storage);
    return format ? quantized_matmul(x, matrix, *format) : matmul(x, transpose(cast(matrix, DType::F32)));
  }
  Value linear(const Value& x, int64_t outputs) const { return times(x, matrix(x.graph(), outputs, x.shape()[-1])); }
  static Value vector(Graph& graph, int64_t size) {
    const size_t seed = graph.params().size();
    return cast(graph.param(std::to_string(seed), Tensor::normal({size}, seed).cast(DType::BF16)), DType::F32);
  }
  Value normed(const Value& x) const { return rms_norm(x, vector(x.graph(), width)); }

  Value attend(const Value& x) const {
    Graph& graph = x.graph();
    const auto project = [&](int64_t count) {
      const Value product = linear(x, count * depth);
      return reshape(has_biases ? product + vector(graph, count * depth) : product, {rows, 1, count, depth});
    };
    const Value cache = graph.param("cache", Tensor::normal({rows, 2, key_heads, 9, depth}, 0));
    const auto [updated, y] =
        cached_attention({cache, project(heads), project(key_heads), project(key_heads),
                          graph.input("starts", {rows}, DType::I32), graph.input("counts", {rows}, DType::I32)},
                         {.scale = 1 / static_cast<double>(depth)});
    graph.update(cache, updated);
    return linear(reshape(y, {rows, 1, heads * depth}), width);
  }

  Graph graph() const {
    Graph graph;
    const Value table = matrix(graph, vocabulary, width), tokens = graph.input("tokens", {rows, 1}, DType::I32);
    const auto* format = std::get_if<BlockFormat>(&storage);
    Value x = format ? quantized_gather(table, tokens, *format) : gather(cast(table, DType::F32), tokens);
    x = x + attend(normed(x));
    const Value inner = normed(x), up = linear(inner, hidden);
    x = x + linear(activation(gate, linear(inner, hidden)) * up, width);
    graph.set_outputs({reshape(times(normed(x), table), {rows, vocabulary})});
    return graph;
  }

  Feeds feeds() const {
    std::vector<int32_t> numbers;
    for (int32_t row = 0; row < rows; ++row) numbers.push_back(8 - row % 9);
    return {{"tokens", Tensor(numbers, {rows, 1})},
            {"starts", Tensor(numbers, {rows})},
            {"counts", Tensor::full({rows}, 1, DType::I32)}};
  }
};

HoistedGraph hoisted(const Graph& graph, const CardFacts& card, PrecisionPolicy policy = PrecisionPolicy::AlwaysF32) {
  return hoist(prepare_for(card, lower(graph, cuda_backend(), policy), {.policy = policy, .may_assume = false}));
}

void expect_five_kernels(const Decoder& decoder, PrecisionPolicy policy) {
  std::vector<std::string> calls;
  const LoweredGraph graph = lower_graph(hoisted(decoder.graph(), kH100, policy).main, {kH100});
  for (const LoweredStep& step : graph.steps) EXPECT_EQ(step.operations.size(), 1);
  for (const Plan::Step& step : graph.plan.steps) calls.push_back(step.kernel);
  const char* const expected[] = {"rms_norm+matmul",       "cached_attention", "matmul",
                                  "rms_norm+gated_matmul", "matmul",           "rms_norm+matmul"};
  ASSERT_EQ(calls.size(), 1 + std::size(expected)) << ::testing::PrintToString(calls);  // after the gather
  for (size_t index = 0; index < std::size(expected); ++index)
    EXPECT_TRUE(calls[1 + index].starts_with(expected[index])) << calls[1 + index];
}

TEST(CudaProjections, ALayerIsFiveKernels) {
  expect_five_kernels({}, PrecisionPolicy::AlwaysF32);
  expect_five_kernels({.rows = 5, .gate = Activation::GeluTanh, .has_biases = true}, PrecisionPolicy::AlwaysF32);
  expect_five_kernels({.width = 512, .hidden = 512, .vocabulary = 512, .heads = 8, .key_heads = 8, .has_biases = true},
                      PrecisionPolicy::AutoMixedBf16);
}

TEST(CudaProjections, NoWiderCopyOfTheWeightsIsKept) {
  for (const CardFacts& card : {kT4, kH100}) {
    for (const Decoder& decoder :
         {Decoder{.key_heads = 2}, Decoder{.storage = DType::F16, .rows = 40, .key_heads = 2}}) {
      const Graph prologue = hoisted(decoder.graph(), card).prologue;
      for (const Graph::Output& output : prologue.outputs()) EXPECT_EQ(prologue.type(output.id).shape.rank(), 1);
    }
  }
}

TEST(CudaProjections, KernelsForGeneratingAssembleForOldAndNewCards) {
  if (const auto problem = nvrtc_problem()) GTEST_SKIP() << "NVRTC " << *problem;
  const std::pair<CardFacts, Decoder> cases[] = {
      {kT4, {.storage = DType::F16, .heads = 1}}, {kA10, {.storage = BlockFormat::Q4_0}}, {kH100, {.rows = 2}}};
  for (const auto& [card, decoder] : cases) {
    Graph graph;
    const Value x = decoder.normed(graph.input("x", {decoder.rows, decoder.width}));
    Value y = silu(decoder.linear(x, 64)) * decoder.linear(x, 64);
    if (card.name == kT4.name)
      y = sample(flatten(decoder.attend(unsqueeze(y, {0})), 1), graph.input("settings", Shape{1, kSampleSettings}));
    graph.set_outputs({y});
    for (const std::string& source : sources_of(lowered(graph, PrecisionPolicy::AlwaysF32, card)))
      EXPECT_FALSE(compile(source, *nvrtc_target(card.architecture)).empty()) << card.name;
  }
}

void expect_like_reference(const Decoder& decoder, double tolerance) {
  SCOPED_TRACE(fmt::format("{} rows of {} and {}", decoder.rows, decoder.width, decoder.hidden));
  const Graph graph = decoder.graph();
  const Tensor exact = run(Session(Device::Reference).with_policy(PrecisionPolicy::F64), graph, decoder.feeds())[0];
  const CompiledGraph compiled = Session(Device::Cuda).compile(graph);
  const std::vector<Tensor> on_host{Tensor::empty(exact.shape(), DType::F32)};
  for (int round = 0; round < 2; ++round) {
    EXPECT_LT(relative_error(compiled.run(decoder.feeds())[0], exact), tolerance);
    compiled.run(decoder.feeds(), on_host);
    EXPECT_LT(relative_error(on_host[0], exact), tolerance);
  }
  const CardFacts& own = Card::at(0).facts();
  for (const CardFacts& card : {kT4, kA10}) {
    if (card.architecture > own.architecture || card.shared_bytes > own.shared_bytes) continue;
    EXPECT_LT(relative_error(run_as_on(card, Libraries::Installed, graph, decoder.feeds())[0], exact), tolerance)
        << card.name;
  }
}

TEST_F(OnACard, FewRowsOfADecoderAreTrueF32) {
  expect_like_reference({.width = 576, .hidden = 1544, .vocabulary = 9001, .has_biases = true}, 1e-6);
  expect_like_reference({.storage = DType::F16, .rows = 2, .width = 72, .hidden = 14344, .gate = Activation::Gelu},
                        1e-6);
  expect_like_reference({.storage = DType::F32, .rows = 3, .width = 1028, .gate = Activation::GeluTanh}, 1e-6);
  expect_like_reference({.rows = 7, .hidden = 4096, .vocabulary = 20000, .has_biases = true}, 1e-6);
}

TEST_F(OnACard, ManyRowsOfADecoderHaveTheAccuracyOfF32) {
  expect_like_reference({.rows = 50, .width = 260, .hidden = 2048, .has_biases = true}, 1e-5);
  expect_like_reference({.storage = DType::F16, .rows = 9, .hidden = 2048}, 1e-5);
}

TEST_F(OnACard, AQuantizedDecoderRoundsOneRowTo16Bits) {
  for (const BlockFormat format : {BlockFormat::Q4_0, BlockFormat::Q4_K, BlockFormat::Q6_K})
    expect_like_reference({.storage = format, .width = 512, .hidden = 8448, .vocabulary = 1000, .has_biases = true},
                          2e-4);
}

TEST_F(OnACard, ADecoderFollowsEachPolicy) {
  using enum PrecisionPolicy;
  for (const auto& [policy, tolerance] : {std::pair{Tf32, 0x1p-9}, {AutoMixed, 0x1p-9}, {AutoMixedBf16, 0x1p-6}}) {
    for (const int64_t rows : {1, 20}) {
      const Decoder decoder{.rows = rows, .width = 512, .hidden = 512, .heads = 8, .key_heads = 8, .has_biases = true};
      const Graph graph = decoder.graph();
      const Tensor result = run(Session(Device::Cuda).with_policy(policy), graph, decoder.feeds())[0];
      EXPECT_LT(relative_error(result, run(Device::Reference, graph, decoder.feeds())[0]), tolerance)
          << to_string(policy);
    }
  }
}

TEST_F(OnACard, TermsOfManyRowsKeepTheRangeOfF32) {
  for (const DType half : {DType::F16, DType::BF16}) {
    Graph graph;
    const Value x = graph.input("x", {12, 256}) * exp(graph.iota({12, 1}, 0, DType::F32) * 12 - 66);
    const Value product = Decoder{half}.linear(x, 128);
    graph.set_outputs({product / reduce_max(abs(x), {1}, {.keep_dims = true})});
    const Feeds feeds = seed_graph(graph);
    EXPECT_TRUE(close(run(Device::Cuda, graph, feeds), run(Device::Reference, graph, feeds), 1e-6));
  }
}

TEST_F(OnACard, ARoundTripReportsABadIndexAndCarriesOn) {
  Graph graph;
  graph.set_outputs({gather(graph.iota({5}, 0, DType::F32), graph.input("index", {1}, DType::I32))});
  const CompiledGraph compiled = Session(Device::Cuda).compile(graph);
  const std::vector<Tensor> result{Tensor::empty({1}, DType::F32)};
  const auto look_up = [&](int index) { compiled.run({{"index", Tensor::full({1}, index, DType::I32)}}, result); };
  for (const int index : {3, 1, 4}) {
    look_up(index);
    EXPECT_EQ(result[0].item<float>(), index);
    EXPECT_TRUE(fails_with("out of range", [&] { look_up(5); }));
  }
}

}  // namespace
}  // namespace cotan::cuda
