// Recurrent layers: each way of cutting one fits its card, compiles, and is right.
#include "backends/cuda/calls/recurrent.h"

#include <cmath>

#include "backends/cuda/nvrtc.h"
#include "backends/cuda/on_a_card.h"
#include "support/cuda.h"

namespace cotan::cuda {
namespace {

using namespace cotan::testing;

const CardFacts kT4{"T4", 75, 40, 64 << 10}, kH100{"H100", 90, 132, 227 << 10};

/// With a length for each row, from none to all of the steps.
Case layer_case(RecurrentCell cell, const RecurrentSizes& sizes) {
  const auto [steps, rows, directions, width] = sizes;
  const int64_t sums = gate_count(cell) * width;
  const double bound = 1 / std::sqrt(width);
  return {describe(RecurrentAttributes{cell}),
          {{{steps, rows, directions, sums}},
           {{directions, sums, width}, DType::F32, -bound, bound},
           {{directions, 2, sums}},
           {{directions, rows, width}},
           {{rows}, DType::I32, 0, 1.5 * static_cast<double>(steps)}},
          [cell](const Values& x) {
            const auto [hidden, last] = recurrent({x[0], x[1], x[2], Values(state_count(cell), x[3]), x[4]}, {cell});
            return concat({flatten(hidden), flatten(last.front()), flatten(last.back())});
          }};
}

TEST(CudaRecurrent, EveryPlanFitsItsCardAndCoversItsWeights) {
  for (const CardFacts& card : {kT4, kH100}) {
    for (const int64_t width : {1, 50, 128, 650, 1024, 2048}) {
      for (const int64_t rows : {1, 20, 5000}) {
        for (const bool is_backward : {false, true}) {
          const auto plan = plan_recurrent({RecurrentCell::Lstm, is_backward, DType::BF16, {9, rows, 2, width}}, card);
          ASSERT_TRUE(plan || width > 128 || rows > 20);
          if (!plan) continue;
          EXPECT_LE(2 * plan->groups * plan->team, card.processors);  // or they would wait for each other for ever
          EXPECT_LE(plan->shared_bytes, card.shared_bytes);
          const int64_t lanes = plan->has_tensor_cores ? 8 : 4;
          EXPECT_GE(plan->team * plan->vectors() * RecurrentPlan::kThreads * lanes, 4 * width * width);
        }
      }
    }
  }
}

TEST(CudaRecurrent, TheLaunchesDoNotDependOnTheLength) {
  const auto sources = [](int64_t steps) {
    const Graph graph = with_gradients(layer_case(RecurrentCell::Lstm, {steps, 64, 1, 512}), DType::BF16);
    std::vector<std::string> all;
    for (const LoweredStep& step : lowered(graph, PrecisionPolicy::AlwaysF32, kH100).steps)
      for (const Operation& operation : step.operations)
        if (operation.launch.is_cooperative && operation.launch.takes_one_struct) all.push_back(operation.source);
    return all;
  };
  EXPECT_EQ(sources(10).size(), 2);
  EXPECT_EQ(sources(10), sources(1000));
}

TEST(CudaRecurrent, KernelsCompileWithAndWithoutAPlan) {
  if (const auto problem = nvrtc_problem()) GTEST_SKIP() << "NVRTC " << *problem;
  std::set<std::string> sources;
  for (const auto& [cell, width] : {std::pair{RecurrentCell::Gru, 300}, {RecurrentCell::Lstm, 8192}}) {
    const Graph graph = with_gradients(layer_case(cell, {2, 3, 1, width}), DType::F16);
    for (const std::string& source : sources_of(lowered(graph, PrecisionPolicy::AlwaysF32, kH100)))
      if (source.find("struct Cell") != std::string::npos) sources.insert(source);
  }
  EXPECT_EQ(sources.size(), 4);
  compile_together(sources);
}

// 25 steps take the ring round.
TEST_F(OnACard, RecurrentLayersInOneBlock) { expect_like_cpu(layer_case(RecurrentCell::Lstm, {25, 5, 2, 50})); }
TEST_F(OnACard, RecurrentLayersInTeams) { expect_like_cpu(layer_case(RecurrentCell::Lstm, {25, 20, 2, 330})); }
TEST_F(OnACard, RecurrentLayersInSeveralTiles) { expect_like_cpu(layer_case(RecurrentCell::Gru, {25, 150, 1, 512})); }

TEST_F(OnACard, RecurrentLayersOnASmallCardGoInTurnsOrStepByStep) {
  const CardFacts tiny{"tiny", 75, 2, 64 << 10};
  for (const Case& row :
       {layer_case(RecurrentCell::Tanh, {3, 140, 1, 24}), layer_case(RecurrentCell::Gru, {3, 5, 2, 600})}) {
    const Graph graph = with_gradients(row, DType::F32);
    const Feeds feeds = feeds_for(row, graph, DType::F32);
    const std::vector<Tensor> expected = run(Device::Cpu, graph, feeds);
    for (const Libraries libraries : {Libraries::Installed, Libraries::None}) {
      const std::vector<Tensor> results = run_as_on(tiny, libraries, graph, feeds);
      for (size_t i = 0; i < results.size(); ++i) EXPECT_LT(relative_error(results[i], expected[i]), 1e-5) << row.name;
    }
  }
}

}  // namespace
}  // namespace cotan::cuda
