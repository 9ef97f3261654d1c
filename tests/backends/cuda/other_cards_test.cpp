// Kernels for cards that are not at hand: within their limits, in their instructions, and right.
#include "backends/cuda/nvrtc.h"
#include "backends/cuda/on_a_card.h"
#include "support/cuda.h"

namespace cotan::cuda {
namespace {

using namespace cotan::testing;
using In = const Values&;

const CardFacts kT4{"T4", 75, 40, 64 << 10}, kA10{"A10", 86, 72, 99 << 10};
const CardFacts kCards[] = {{"V100", 70, 80, 96 << 10},      kT4,
                            {"A100", 80, 108, 163 << 10},    kA10,
                            {"L4", 89, 58, 99 << 10},        {"H100", 90, 132, 227 << 10},
                            {"RTX 5090", 120, 170, 99 << 10}};

/// Those that take dynamic shared memory, at its most.
std::vector<Case> demanding_cases() {
  const auto product = [](In x) { return matmul(x[0], x[1]); };
  return {attention_case("attention", {1, 70, 2, 128}, {1, 70, 2, 128}),
          attention_case("attention_deep", {1, 70, 1, 256}, {1, 70, 1, 256}, {.causal = true}),
          {"narrow_product", {{{16, 2048}}, {{2048, 48}}}, product},
          {"wide_product", {{{700, 160}}, {{160, 900}}}, product}};
}

TEST(CudaOtherCards, NoKernelAsksForMoreSharedMemoryThanTheCardHas) {
  for (const CardFacts& card : kCards) {
    for (const Case& row : demanding_cases()) {
      for (const DType floats : {DType::F32, DType::F16}) {
        for (const LoweredStep& step : lowered(with_gradients(row, floats), PrecisionPolicy::AlwaysF32, card).steps)
          for (const Operation& operation : step.operations)
            EXPECT_LT(operation.launch.shared_bytes, card.shared_bytes) << row.name << " on " << card.name;
      }
    }
  }
}

// Only assembling finds an instruction that a card lacks. The case has a small kernel of each kind that spells any out.
TEST(CudaOtherCards, KernelsAssembleForEachGeneration) {
  if (const auto problem = nvrtc_problem()) GTEST_SKIP() << "NVRTC " << *problem;
  const Case row{"mixed", {{{1, 16, 1, 16}}, {{16, 16}}}, [](In x) {
                   const Value heads = maximum(gelu(matmul(x[0], x[1])), x[0]);
                   return attention(heads, heads, heads, AttentionLayout::BSHD, MaskKind::Causal);
                 }};
  for (const CardFacts& card : kCards) {
    const std::optional<std::string> target = nvrtc_target(card.architecture);
    if (!target) continue;  // this NVRTC has dropped it
    for (const std::string& source : sources_of(lowered(row.graph(DType::BF16), PrecisionPolicy::AlwaysF32, card)))
      EXPECT_FALSE(compile(source, *target).empty()) << card.name;
  }
}

TEST(CudaOtherCards, ACardThatTheNewestToolkitHasDroppedGetsTheOneBefore) {
  using Majors = std::vector<int>;
  EXPECT_EQ(rank_toolkits(13000, {90}), (Majors{13, 12}));
  EXPECT_EQ(rank_toolkits(13000, {90, 70}), (Majors{12, 13}));
  EXPECT_EQ(rank_toolkits(14020, {61, 86}), (Majors{13, 12}));
  EXPECT_EQ(rank_toolkits(12080, {70}), (Majors{12}));
  EXPECT_EQ(rank_toolkits(11080, {70}), Majors());
}

TEST_F(OnACard, TheKernelsOfLesserCardsMatchCpu) {
  const CardFacts& own = Card::at(0).facts();
  for (const CardFacts& card : {kT4, kA10}) {
    if (card.architecture > own.architecture || card.shared_bytes > own.shared_bytes) continue;
    for (const Case& row : demanding_cases()) {
      for (const auto& [floats, tolerance] : {std::pair{DType::F32, 1e-5}, {DType::F16, 0x1p-9}}) {
        const Graph graph = with_gradients(row, floats);
        const Feeds feeds = feeds_for(row, graph, floats);
        const std::vector<Tensor> expected = run(Device::Cpu, graph, feeds);
        const std::vector<Tensor> results = run_as_on(card, Libraries::Installed, graph, feeds);
        for (size_t i = 0; i < results.size(); ++i)
          EXPECT_LT(relative_error(results[i], expected[i]), tolerance) << row.name << " on " << card.name;
      }
    }
  }
}

}  // namespace
}  // namespace cotan::cuda
