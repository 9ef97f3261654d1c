// What tuning a language model needs: losses in chunks, gates, thin products, sums of products and packed texts.
#include "backends/cuda/on_a_card.h"
#include "backends/cuda/rewrites.h"
#include "codegen/chunked_loss.h"
#include "compiler/pipeline.h"
#include "cotan/transforms.h"
#include "ops/linear_cross_entropy.h"
#include "support/cuda.h"

namespace cotan::cuda {
namespace {

using namespace cotan::testing;
using In = const Values&;
using conformance::Data;

const CardFacts kH100{"H100", 90, 132, 227 << 10};

Data small(const Shape& shape) { return {shape, DType::F32, -0.05, 0.05}; }

/// x, and then W, A and B for the gate and the values, and W for the way back.
Case adapted_gated_layer(int64_t rows, int64_t width, int64_t hidden) {
  const Data w = small({hidden, width}), a = small({16, width}), b = small({hidden, 16});
  return {"gated", {{{rows, width}}, w, a, b, w, a, b, small({width, hidden})}, [](In x) {
            const auto adapted = [&](size_t first) {
              return matmul(x[0], transpose(x[first])) +
                     matmul(matmul(x[0], transpose(x[first + 1])), transpose(x[first + 2]));
            };
            return matmul(silu(adapted(1)) * adapted(4), transpose(x[7]));
          }};
}

/// x, and then A and B for the gate, the values and the way back. No W hides an error in what they give.
Case wholly_adapted_gated_layer(int64_t rows, int64_t width, int64_t hidden, int64_t rank) {
  const Data a{{rank, width}, DType::F32, -0.4, 0.4}, b{{hidden, rank}, DType::F32, -0.4, 0.4};
  return {"wholly_adapted", {{{rows, width}}, a, b, a, b, small({rank, hidden}), small({width, rank})}, [](In x) {
            const auto update = [&](const Value& input, size_t first) {
              return matmul(matmul(input, transpose(x[first])), transpose(x[first + 1]));
            };
            return update(silu(update(x[0], 1)) * update(x[0], 3), 5);
          }};
}

Case rotated_heads() {
  return {"rotary", {{{2, 9, 3, 16}}, {{1, 9, 1, 8}}, {{1, 9, 1, 8}}}, [](In x) {
            return rotary_embedding(x[0], x[1], x[2]);
          }};
}

/// One label in eight is ignored.
Case output_layer(int64_t rows, int64_t classes, size_t result = 0) {
  return {"output_layer",
          {{{rows, 32}}, {{rows}, DType::I64, 0, static_cast<double>(classes)}, {{classes}}, small({classes, 32})},
          [=](In x) {
            const LinearCrossEntropyAttributes settings{
                .ignore_index = -100, .smoothing = 0.125, .cap = 3, .has_bias = true};
            const Values operands{x[0], where(x[1] < classes / 8, -100, x[1]), x[2], x[3]};
            const Value value = emit_all(OpKind::LinearCrossEntropy, operands, make_attributes(settings))[result];
            return result == 0 ? cast(value, x[0].dtype()) : value;
          }};
}

Case plain_output_layer(int64_t rows, int64_t classes) {
  return {"plain_output_layer",
          {{{rows, 32}}, {{rows}, DType::I64, 0, static_cast<double>(classes)}, {{classes, 32}, DType::F32, -0.3, 0.3}},
          [=](In x) {
            const Values operands{x[0], where(x[1] < classes / 8, -100, x[1]), x[2]};
            const auto settings = make_attributes(LinearCrossEntropyAttributes{.ignore_index = -100});
            return cast(emit_all(OpKind::LinearCrossEntropy, operands, settings)[0], x[0].dtype());
          }};
}

Graph claimed(const Case& row, DType floats) {
  return lower(with_gradients(row, floats), cuda_backend(), PrecisionPolicy::AlwaysF32);
}

int count_steps(const LoweredGraph& graph, const std::function<bool(const Plan::Step&)>& counts) {
  return static_cast<int>(std::ranges::count_if(graph.plan.steps, counts));
}

TEST(ChunkedLoss, GivesTheWholeOnesResultsInChunksOfAnySize) {
  std::vector<Case> cases{output_layer(11, 37), output_layer(11, 37, 1)};
  std::ranges::copy_if(conformance::table(), std::back_inserter(cases),
                       [](const Case& row) { return row.name.starts_with("linear_cross_entropy"); });
  for (const Case& row : cases) {
    const Graph whole = claimed(row, DType::F32);
    ASSERT_TRUE(std::ranges::any_of(whole.nodes(), is_linear_cross_entropy, &Node::kind)) << row.name;
    const Feeds feeds = feeds_for(row, whole, DType::F32);
    for (const int64_t bytes : {1, 600, 1 << 20}) {
      EXPECT_TRUE(
          close(run(Device::Reference, chunk_losses(whole, bytes), feeds), run(Device::Reference, whole, feeds), 1e-5))
          << row.name << " in " << bytes << " bytes";
    }
  }
}

TEST(CudaPlan, ALossHoldsTheLogitsOfOneChunk) {
  constexpr int64_t kRows = 16384, kClasses = 128000;  // 4 GB of logits
  EXPECT_LT(lowered(with_gradients(output_layer(kRows, kClasses), DType::BF16)).plan.arena_bytes, 700 << 20);
}

TEST(CudaRewrites, KeepTheResultsOfAGatedLayerWithAdapters) {
  const Case row = adapted_gated_layer(2048, 512, 24);
  const Graph graph = claimed(row, DType::F32), fitted = fit_thin_products(fit_gates(graph));
  EXPECT_EQ(count_nodes(fitted, OpKind::Activation), 2);
  EXPECT_LT(count_nodes(fitted, OpKind::MatMul), count_nodes(graph, OpKind::MatMul));
  const Feeds feeds = feeds_for(row, graph, DType::F32);
  EXPECT_TRUE(close(run(Device::Cpu, fitted, feeds), run(Device::Cpu, graph, feeds), 1e-4));
}

TEST(CudaRewrites, RotatingSixteenBitHeadsChangesNoBitAndStoresNoWiderCopy) {
  const Case row = rotated_heads();
  const Graph graph = lower(row.graph(DType::BF16), cuda_backend(), PrecisionPolicy::AlwaysF32);
  const Feeds feeds = row.feeds(DType::BF16);
  EXPECT_TRUE(holds(run(Device::Reference, fit_halves(graph), feeds)[0],
                    run(Device::Reference, graph, feeds)[0].to_vector<double>()));
  const auto is_whole = [](const Plan::Step& step) { return step.results[0].shape == Shape{2, 9, 3, 16}; };
  EXPECT_EQ(count_steps(lowered(row.graph(DType::BF16)), is_whole), 1);
}

TEST(CudaPlan, OnHopperAGatedLayerWritesEachWideValueOnce) {
  const Case row = adapted_gated_layer(4096, 2048, 8192);
  const LoweredGraph graph = lowered(with_gradients(row, DType::BF16), PrecisionPolicy::AlwaysF32, kH100);
  // One for g, one for u and h, and one for their gradients.
  EXPECT_EQ(count_steps(graph, [](const Plan::Step& step) { return step.results[0].shape == Shape{4096, 8192}; }), 3);
}

TEST(CudaPlan, OneKernelTakesAllThinProductsOfAGatesGradientsWhereItFits) {
  const auto count_gates = [](int64_t rank, DType floats, const CardFacts& card) {
    const Graph graph = with_gradients(wholly_adapted_gated_layer(2048, 128, 8192, rank), floats);
    return count_steps(lowered(graph, PrecisionPolicy::AlwaysF32, card),
                       [](const Plan::Step& step) { return step.kernel == "adapted_gate_backward"; });
  };
  EXPECT_EQ(count_gates(16, DType::BF16, kH100), 1);
  EXPECT_EQ(count_gates(8, DType::F16, kH100), 1);
  EXPECT_EQ(count_gates(32, DType::BF16, kH100), 0);
  EXPECT_EQ(count_gates(16, DType::F32, kH100), 0);
  EXPECT_EQ(count_gates(16, DType::BF16, CardFacts()), 0);
}

TEST(CudaPlan, InTrainingTheResidualStreamHasTheTypeOfABf16Embedding) {
  for (const DType stored : {DType::BF16, DType::F32}) {
    Graph graph;
    const Value table = cast(graph.param("table", {100, 64}, stored), DType::F32), w = graph.param("w", {64, 64});
    const Value embedded = gather(table, graph.input("tokens", {4, 8}, DType::I64));
    graph.set_outputs({sum(silu(embedded + matmul(embedded, w)))});
    const Graph step = lower(grad_with_loss(graph, {"w"}), cuda_backend(), PrecisionPolicy::AutoMixedBf16);
    EXPECT_EQ(std::ranges::find(step.nodes(), OpKind::Add, &Node::kind)->results[0].dtype, stored);
  }
}

TEST_F(OnACard, AGatedLayerWithAdaptersMatchesCpu) {
  expect_like_cpu(adapted_gated_layer(2000, 1000, 2056));  // no tile is whole at any edge
  expect_like_cpu(adapted_gated_layer(4352, 512, 4096));   // blocks take several tiles, in bands of two heights
  expect_like_cpu(rotated_heads());
}

TEST_F(OnACard, AGateBetweenAdaptersMatchesCpu) {
  expect_like_cpu(wholly_adapted_gated_layer(3501, 128, 2056, 16));  // the last strip, band and step are not whole
  expect_like_cpu(wholly_adapted_gated_layer(2048, 128, 4096, 8));
}

TEST_F(OnACard, SumsOfProductsInEveryLayoutMatchCpu) {
  constexpr int64_t kRows = 2040, kColumns = 1976;
  expect_like_cpu(
      {"layouts",
       {{{200, kRows}}, small({200, kColumns}), {{kRows, 8}}, small({kColumns, 8}), {{kColumns}}, {{kRows, kColumns}}},
       [](In x) { return gelu(matmul(transpose(x[0]), x[1]) + x[4] + matmul(x[2], transpose(x[3])) + x[5]); }});
  expect_like_cpu(
      {"alone", {{{4096, 768}}, small({768, 3072}), {{3072}}}, [](In x) { return gelu(matmul(x[0], x[1]) + x[2]); }});
}

TEST_F(OnACard, ALossInChunksMatchesCpu) {
  expect_like_cpu(output_layer(1100, 70001));
  expect_like_cpu(plain_output_layer(1100, 70008));
  expect_like_cpu(plain_output_layer(40, 16392));  // all of a row stays in shared memory
}

TEST_F(OnACard, ALossOverManyClassesReportsALabelOutOfRange) {
  const Case row = plain_output_layer(2, 20000);
  const Graph graph = with_gradients(row, DType::BF16);
  Feeds feeds = feeds_for(row, graph, DType::BF16);
  feeds[1].value = Tensor(Ints{7000, 20000}, {2});
  EXPECT_TRUE(fails_with("index 20000 is out of range", [&] { run(Device::Cuda, graph, feeds)[1].to(Device::Cpu); }));
}

TEST_F(OnACard, TextsThatShareARowMatchCpu) {
  const auto masked = [](const std::function<Value(const Value& query, const Value& key)>& sees,
                         const AttentionOptions& options) {
    return Case{"masked", {{{2, 333, 4, 64}}, {{2, 333, 2, 64}}, {{2, 333, 2, 64}}}, [=](In x) {
                  Graph& graph = x[0].graph();
                  const Value shift = graph.iota({2, 1, 1, 1}, 0) * 37;
                  AttentionOptions all = options;
                  all.mask = sees(graph.iota({1, 1, 333, 1}, 2) + shift, graph.iota({1, 1, 1, 333}, 3) + shift);
                  return attention(x[0], x[1], x[2], AttentionLayout::BSHD, all);
                }};
  };
  const auto is_same_text = [](const Value& query, const Value& key) { return equal(query / 150, key / 150); };
  expect_like_cpu(masked(is_same_text, {.causal = true}));
  expect_like_cpu(masked(is_same_text, {.causal = true, .window = 70}));
  expect_like_cpu(masked([](const Value& /*query*/, const Value& key) { return key > 140; }, {}));
  expect_like_cpu(
      masked([](const Value& query, const Value& key) { return query * key / 7 * 7 < query * key - 2; }, {}));
}

}  // namespace
}  // namespace cotan::cuda
