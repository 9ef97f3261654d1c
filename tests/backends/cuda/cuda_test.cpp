// The CUDA backend: what can be told without a card, and then what needs one.
#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <future>
#include <set>

#include "backends/cuda/dependencies.h"
#include "backends/cuda/dialect.h"
#include "backends/cuda/disk_cache.h"
#include "backends/cuda/nvrtc.h"
#include "backends/cuda/on_a_card.h"
#include "cotan/transforms.h"
#include "support/cuda.h"
#include "support/random_graph.h"
#include "support/testing.h"

namespace cotan::cuda {
namespace {

using namespace cotan::testing;
using In = const Values&;

/// Sizes that reach the tilings, tiles and library kernels which the conformance table is too small for.
const std::vector<Case>& large_cases() {
  constexpr DType kIndex = DType::I64;
  const auto norm = [](In x) { return layer_norm(x[0], x[1], x[2]); };
  const auto batch_norm = [](In x) { return batch_norm_training(x[0], x[1], x[2]).y; };
  const auto groups_of = [](int64_t groups) { return [=](In x) { return group_norm(x[0], x[1], x[2], {groups}); }; };
  const auto pooled = [](auto layer) {
    return [=](In x) { return avgpool2d(layer(x), {.window = {2}, .stride = {1}}); };
  };
  const auto product = [](In x) { return gelu(matmul(x[0], x[1]) + x[2]); };
  static const std::vector<Case> cases = {
      {"norm_by_warps", {{{2100, 768}}, {{768}}, {{768}}}, norm},
      {"norm_by_blocks", {{{70, 5001}}, {{5001}}, {{5001}}}, norm},
      {"norm_streamed", {{{5, 20008}}, {{20008}}, {{20008}}}, norm},
      {"norm_of_short_rows", {{{3001, 6}}, {{6}}, {{6}}}, norm},
      {"adaptive_norm",
       {{{5, 77, 384}}, {{5, 1, 384}}, {{5, 1, 384}}},
       [](In x) { return ada_layer_norm(x[0], x[1], x[2]); }},
      {"batch_norm", {{{9, 64, 45, 45}}, {{64}}, {{64}}}, batch_norm},
      {"batch_norm_of_odd_channels", {{{9, 35, 13, 11}}, {{35}}, {{35}}}, batch_norm},
      {"group_norm", {{{3, 96, 33, 31}}, {{96}}, {{96}}}, groups_of(32)},
      {"group_norm_of_one_group", {{{2, 10, 9000}}, {{10}}, {{10}}}, groups_of(1)},
      {"group_norm_channels_last", {{{3, 96, 33, 31}}, {{96}}, {{96}}}, pooled(groups_of(32))},
      {"instance_norm_channels_last", {{{1, 35, 90, 70}}, {{35}}, {{35}}}, pooled(groups_of(35))},
      {"cross_entropy",
       {{{40, 20001}}, {{40}, kIndex, 0, 20001}},
       [](In x) { return softmax_cross_entropy_with_logits(x[0], x[1]); }},
      {"total", {{{1200, 1000}}}, [](In x) { return mean(x[0] * x[0]); }},
      {"middle_axes", {{{7, 300, 3, 5, 12}}}, [](In x) { return reduce_max(x[0], {1, 3}); }},
      {"embedding", {{{300, 256}}, {{4, 500}, kIndex, -300, 300}}, [](In x) { return gather(x[0], x[1]); }},
      {"sort", {{{3, 1500, 2}, DType::I32, 0, 200}}, [](In x) { return argsort(x[0], {1, true}); }},
      {"argmax", {{{9, 3000}, DType::I32, 0, 200}}, [](In x) { return argmax(x[0], 1); }},
      {"cumsum", {{{9, 1001}}}, [](In x) { return cumsum(x[0], 1); }},
      {"matmul", {{{520, 264}}, {{264, 392}, DType::F32, -0.1, 0.1}, {{392}}}, product},
      {"matmul_unaligned", {{{3, 131, 67}}, {{3, 67, 259}, DType::F32, -0.1, 0.1}, {{259}}}, product},
      {"matmul_with_residual",
       {{{256, 256}}, {{256, 256}}, {{256}}},
       [](In x) { return matmul(x[0], x[1]) + x[2] + x[0]; }},
      {"maxpool",
       {{{2, 16, 33, 31}}},
       [](In x) { return maxpool2d(x[0], {.window = {3}, .stride = {2}, .padding = {1}}); }},
      conv_case("conv", {4, 64, 28, 28}, {64, 64, 3, 3}, {.padding = {1}}),
      conv_case("conv_stem", {2, 3, 64, 64}, {64, 3, 7, 7}, {.stride = {2}, .padding = {3}}),
      conv_case("conv_multiplied", {2, 32, 20, 20}, {64, 1, 3, 3}, {.padding = {1}, .groups = 32}),
      conv_case("conv_grouped", {2, 32, 20, 20}, {64, 4, 3, 3}, {.stride = {2}, .padding = {1}, .groups = 8}),
      conv_case("conv_pointwise", {2, 64, 14, 14}, {128, 64, 1, 1}, {}),
      attention_case("attention", {2, 256, 3, 64}, {2, 384, 3, 64}),
      attention_case("attention_causal", {2, 333, 2, 64}, {2, 333, 2, 64}, {.causal = true}),
      attention_case("attention_grouped", {1, 320, 4, 128}, {1, 320, 2, 128}, {.causal = true}),
      attention_case("attention_window", {1, 150, 2, 40}, {1, 270, 1, 40}, {.causal = true, .window = 70}),
      attention_case("attention_deep", {1, 70, 1, 256}, {1, 70, 1, 256}),
      {"attention_joined",
       {{{2, 256, 8, 64}}},
       [](In x) {
         const Values parts = split(x[0], {4, 2, 2}, 2);
         return attention(parts[0], parts[1], parts[2], AttentionLayout::BSHD, MaskKind::Causal);
       }},
      {"attention_packed",
       {{{2, 256, 6, 32}}, {{2, 1, 1, 256}}},
       [](In x) {
         const Values parts = split(x[0], {2, 2, 2}, 2);
         return attention(parts[0], parts[1], parts[2], AttentionLayout::BSHD, {.bias = x[1]}) +
                attention(parts[0], parts[1], parts[2], AttentionLayout::BSHD, MaskKind::Causal);
       }},
  };
  return cases;
}

TEST(CudaKernels, AllThatTheConformanceTableNeedsCompile) {
  if (const auto problem = nvrtc_problem()) GTEST_SKIP() << "NVRTC " << *problem;
  std::set<std::string> sources;
  for (const Case& row : conformance::table()) sources.merge(sources_of(lowered(with_gradients(row, DType::F32))));
  compile_together(sources);
}

TEST(CudaKernels, LargeOnesCompileInBf16) {
  if (const auto problem = nvrtc_problem()) GTEST_SKIP() << "NVRTC " << *problem;
  std::set<std::string> sources;
  for (const Case& row : large_cases())
    if (!row.name.starts_with("attention") || row.name == "attention_window")  // each of those takes seconds
      sources.merge(sources_of(lowered(with_gradients(row, DType::BF16))));
  compile_together(sources);
}

Graph norm_and_loss(int64_t rows) {
  Graph graph;
  const Value x = graph.input("x", {rows, 768}), w = graph.param("w", {768, 1024}), gamma = graph.param("gamma", {768});
  const Value logits = matmul(layer_norm(matmul(x, graph.param("square", {768, 768})), gamma, Value()), w);
  graph.set_outputs({sum(softmax_cross_entropy_with_logits(logits, graph.input("labels", {rows}, DType::I64)))});
  return grad_with_loss(graph, {"square", "gamma", "w"});
}

TEST(CudaPlan, UnderMixedPrecisionNoActivationIsStoredInF32) {
  for (const Plan::Step& step : lowered(norm_and_loss(4096), PrecisionPolicy::AutoMixedBf16).plan.steps)
    for (const TensorType& type : step.results)
      EXPECT_FALSE(type.shape.element_count() >= 4096 * 768 && type.dtype != DType::BF16) << step.kernel;
}

TEST(CudaPlan, AnotherBatchSizeNeedsNoNewKernels) {
  const auto sources_at = [](int64_t rows) {
    Graph graph;
    const Value x = graph.input("x", {rows, 384}), bias = graph.param("bias", {384});
    graph.set_outputs({softmax(layer_norm(gelu(x + bias), bias, bias))});
    return sources_of(lowered(grad_with_loss(graph, {"x", "bias"})));
  };
  EXPECT_EQ(sources_at(1000), sources_at(1531));
}

TEST(CudaPlan, AttentionNeedsMemoryLinearInTheLength) {
  const auto bytes_at = [](int64_t length) {
    const Shape shape{1, length, 2, 64};
    return lowered(with_gradients(attention_case("", shape, shape, {.causal = true}), DType::F32)).plan.arena_bytes;
  };
  EXPECT_LE(bytes_at(16384), 4 * bytes_at(4096));
}

TEST(CudaPlan, OffsetsBeyond32BitsGet64) {
  const auto source_at = [](int64_t count) {
    Graph graph;
    graph.set_outputs({-graph.input("x", {count}, DType::I8)});
    return *sources_of(lowered(graph)).begin();
  };
  EXPECT_NE(source_at(1 << 20).find("i32 position"), std::string::npos);
  EXPECT_NE(source_at(int64_t{1} << 32).find("i64 position"), std::string::npos);
}

TEST(CudaPlan, OnlyOperationsThatShareMemoryAreOrdered) {
  Graph graph;
  const Value x = graph.input("x", {8, 8}), w = graph.param("w", {8, 8});
  graph.set_outputs({matmul(matmul(x, w), cumsum(x, 0))});
  graph.update(w, w * 2);
  const LoweredGraph result = lowered(graph);
  std::vector<std::string> edges;
  const auto dependencies = find_dependencies(result);
  for (size_t step = 0; step < dependencies.size(); ++step)
    for (const int other : dependencies[step])
      edges.push_back(result.plan.steps[other].kernel + ">" + result.plan.steps[step].kernel);
  std::ranges::sort(edges);
  EXPECT_EQ(edges, (std::vector<std::string>{"cumsum>matmul", "matmul>matmul", "matmul>mul"}));
}

TEST(CudaPlan, UpdatesOfManyParametersShareALaunch) {
  Graph graph;
  const Value rate = graph.input("rate", {});
  for (int index = 1; index <= 40; ++index) {
    const Value w = graph.param(fmt::format("w{}", index), {index * 8});
    graph.update(w, w - w * rate);
  }
  const LoweredGraph result = lowered(graph);
  EXPECT_EQ(result.steps.size(), 40);
  EXPECT_EQ(find_bundles(result).size(), 2);
  if (!nvrtc_problem()) compile_together({bundled(*sources_of(result).begin(), 32)});
}

TEST(CudaDiskCache, SurvivesDamageRivalsAndAFolderThatCannotBeMade) {
  const std::filesystem::path folder = ::testing::TempDir() + "cotan-cache-" + std::to_string(getpid());
  const DiskCache cache(folder / "inner");
  const std::string value(100000, 'v');
  EXPECT_EQ(cache.find("key"), std::nullopt);
  cache.keep("key", value);
  auto rival = std::async(std::launch::async, [&] {
    for (int round = 0; round < 50; ++round) cache.keep("key", value);
  });
  for (int round = 0; round < 50; ++round) ASSERT_TRUE(cache.find("key") == value);
  rival.get();

  const std::filesystem::path entry = folder / "inner" / digest("key");
  for (const size_t size : {50000, 3, 0}) {
    std::filesystem::resize_file(entry, size);
    EXPECT_EQ(cache.find("key"), std::nullopt);
  }
  const DiskCache blocked(entry / "below-a-file");
  blocked.keep("key", value);
  EXPECT_EQ(blocked.find("key"), std::nullopt);
  std::filesystem::remove_all(folder);
}

class LargeOnACard : public OnACard, public ::testing::WithParamInterface<size_t> {};

TEST_P(LargeOnACard, MatchesCpuLaunchedAndReplayed) { expect_like_cpu(large_cases()[GetParam()]); }

INSTANTIATE_TEST_SUITE_P(Cases, LargeOnACard, ::testing::Range(size_t{0}, large_cases().size()),
                         [](const auto& info) { return large_cases()[info.param].name; });

TEST_F(OnACard, WithoutTheLibrariesProductsStillMatchReference) {
  for (const Case& row : conformance::table()) {
    const Graph graph = with_gradients(row, DType::F32);
    if (count_nodes(graph, OpKind::MatMul) + count_nodes(graph, OpKind::Conv) +
            count_nodes(graph, OpKind::ConvBackwardInput) ==
        0)
      continue;
    if (needs_libraries(graph)) continue;
    SCOPED_TRACE(row.name);
    const Feeds feeds = feeds_for(row, graph, DType::F32);
    EXPECT_TRUE(
        close(run_as_on(Card::at(0).facts(), Libraries::None, graph, feeds), run(Device::Reference, graph, feeds)));
  }
}

TEST_F(OnACard, LibrariesTakeTheUsualProductsAndTheirReluPassesNan) {
  for (const DType dtype : {DType::F32, DType::BF16}) {
    Graph graph;
    const Value x = graph.input("x", {64, 64, 64, 64}, dtype), bias = graph.param("bias", {64}, dtype);  // not small
    const Value heads = reshape(x, {64, 1024, 4, 64});
    graph.set_outputs({relu(matmul(x, graph.param("w", {64, 64}, dtype)) + bias),
                       relu(conv2d(x, graph.param("filter", {64, 64, 3, 3}, dtype), bias)),
                       attention(heads, heads, heads, AttentionLayout::BSHD, MaskKind::Causal)});
    seed_graph(graph);
    const CompiledGraph compiled = Session(Device::Cuda).with_policy(PrecisionPolicy::Tf32).compile(graph);
    const std::vector<Tensor> results = compiled.run({{"x", Tensor::full(x.shape(), NAN, dtype)}});
    for (size_t i = 0; i < 2; ++i)
      EXPECT_TRUE(holds(results[i], std::vector<double>(results[i].element_count(), NAN))) << "output " << i;
    const auto by_library = std::ranges::count_if(
        compiled.plan().steps, [](const Plan::Step& step) { return step.kernel.find("(cu") != std::string::npos; });
    EXPECT_EQ(by_library, dtype == DType::F32 ? 2 : 3);
  }
}

TEST_F(OnACard, OnlyThePolicyAllowsTf32) {
  for (const Case& row : large_cases()) {
    if (row.name != "matmul_with_residual" && row.name != "conv") continue;
    const Tensor exact = run(Device::Cpu, row.graph(), row.feeds())[0];
    const double error = relative_error(
        run(Session(Device::Cuda).with_policy(PrecisionPolicy::Tf32), row.graph(), row.feeds())[0], exact);
    EXPECT_GT(error, 1e-5) << row.name;
    EXPECT_LT(error, 1e-3) << row.name;
  }
}

class RandomOnACard : public OnACard, public ::testing::WithParamInterface<int> {};

TEST_P(RandomOnACard, GraphsAgreeWithReference) {
  for (int seed = 10 * GetParam(); seed < 10 * GetParam() + 10; ++seed)
    EXPECT_EQ(test::disagreement_with_reference(test::make_random_graph(seed), Device::Cuda), "") << "seed " << seed;
}

INSTANTIATE_TEST_SUITE_P(Tens, RandomOnACard, ::testing::Range(0, 30));

Graph lookup() {
  Graph graph;
  const Value table = graph.constant(Tensor(std::vector<float>{10, 20, 30}, {3}));
  graph.set_outputs({gather(table, graph.input("at", {1}, DType::I64)) + 1});
  return graph;
}

TEST_F(OnACard, ABadIndexIsReportedByItsOwnResultAndTheCardCarriesOn) {
  const CompiledGraph compiled = Session(Device::Cuda).compile(lookup());
  for (int round = 0; round < 6; ++round) {
    const Tensor bad = compiled.run({{"at", {7}}})[0];
    EXPECT_EQ(bad.device(), Device::Cuda);
    EXPECT_EQ(std::async(std::launch::async, [&] { return compiled.run({{"at", {-1}}})[0].item<float>(); }).get(), 31);
    for (int read = 0; read < 2; ++read)
      EXPECT_TRUE(fails_with("gather: index 7 is out of range for an axis of size 3", [&] { bad.item<float>(); }));
    EXPECT_EQ(compiled.run({{"at", {1}}})[0].item<float>(), 21);
  }
  compiled.run({{"at", {9}}});  // dropped unread
  EXPECT_TRUE(fails_with("index 9", [&] { compiled.run({{"at", {1}}})[0].item<float>(); }));
  EXPECT_EQ(compiled.run({{"at", {0}}})[0].item<float>(), 11);
}

TEST_F(OnACard, ABadIndexIsReportedByWhatIsComputedFromItsResultOnAnotherThread) {
  const CompiledGraph compiled = Session(Device::Cuda).compile(lookup());
  const Func doubled("doubled", [](Graph& graph) { return graph.input("x", {1}) * 2; });
  const auto work = [&] { return doubled.run_on(Device::Cuda, {{"x", compiled.run({{"at", {7}}})[0]}})[0]; };
  const Tensor later = std::async(std::launch::async, work).get();
  EXPECT_TRUE(fails_with("index 7 is out of range", [&] { later.item<float>(); }));
}

TEST_F(OnACard, RunningOutOfMemoryGivesTheSizeAndTheCardCarriesOn) {
  const auto side = static_cast<int64_t>(std::sqrt(Card::at(0).facts().memory_bytes / sizeof(float))) - 8;
  Graph graph;
  graph.set_outputs({reduce_max(cumsum(broadcast_to(graph.input("x", {}), {side, side}), 0))});
  EXPECT_TRUE(
      fails_with("running the graph needs", [&] { run(Device::Cuda, graph, {{"x", {1.F}}}); }, ErrorKind::OutOfMemory));
  EXPECT_TRUE(fails_with(
      std::to_string(side * side * sizeof(float)) + " bytes",
      [&] { cuda_backend().allocate({{side, side}}, Device::Cuda); }, ErrorKind::OutOfMemory));
  EXPECT_EQ(run(Device::Cuda, lookup(), {{"at", {2}}})[0].item<float>(), 31);
}

TEST_F(OnACard, PositionsBeyond32BitsAreReached) {
  constexpr int64_t kCount = (int64_t{1} << 31) + 8;
  Graph graph;
  graph.set_outputs({cast(graph.iota({kCount}, 0) >> graph.input("shift", {}, DType::I64), DType::U8)});
  const Tensor result = run(Device::Cuda, graph, {{"shift", {28}}})[0];
  EXPECT_TRUE(holds(result.rows(kCount - 9, kCount - 7), {7, 8}));
}

TEST_F(OnACard, ThreadsCompileCaptureAndRunAtOnce) {
  const Func model("layer", [](Graph& graph) {
    const Value x = graph.input("x", {Dim("batch"), 512});
    return softmax(matmul(x, graph.param("w", Tensor::normal({512, 256}, 1, 0.05))));
  });
  std::vector<std::future<void>> threads;
  for (int thread = 0; thread < 6; ++thread) {
    threads.push_back(std::async(std::launch::async, [&, thread] {
      std::vector<std::pair<Feeds, Tensor>> unread;
      for (int round = 0; round < 24; ++round) {
        const Feeds feeds{{"x", Tensor::normal({1 + (thread + round / 4) * 17, 512}, round)}};
        unread.emplace_back(feeds, model.run_on(Device::Cuda, feeds)[0]);
        if (thread == 0 && round % 8 == 0) clear_cache();
      }
      for (const auto& [feeds, result] : unread) EXPECT_TRUE(close(result, model.run_on(Device::Cpu, feeds)[0]));
    }));
  }
  for (auto& thread : threads) thread.get();
}

TEST_F(OnACard, AProfileTimesEveryStep) {
  Graph graph = norm_and_loss(64);
  Feeds feeds = seed_graph(graph);
  feeds.push_back({"labels", Tensor::zeros({64}, DType::I64)});
  double end = 0;
  for (const Plan::Step& step : Session(Device::Cuda).compile(graph).profile(feeds).steps) {
    EXPECT_NEAR(step.start_seconds, end, 1e-6);
    EXPECT_GT(step.seconds, 0) << step.kernel;
    end = step.start_seconds + step.seconds;
  }
}

}  // namespace
}  // namespace cotan::cuda
