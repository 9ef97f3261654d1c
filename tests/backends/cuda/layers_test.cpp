// The layers that get kernels of their own on CUDA: large products in f32, pictures' channels, resizing and windows.
#include <cmath>

#include "backends/cuda/nvrtc.h"
#include "backends/cuda/on_a_card.h"
#include "backends/cuda/rewrites.h"
#include "compiler/pipeline.h"
#include "support/cuda.h"

namespace cotan::cuda {
namespace {

using namespace cotan::testing;
using In = const Values&;

const CardFacts kHopper{"H100", 90, 132, 227 << 10};

int64_t count_steps(const LoweredGraph& graph, const std::string& part) {
  return std::ranges::count_if(graph.plan.steps,
                               [&](const Plan::Step& step) { return step.kernel.find(part) != std::string::npos; });
}

Value product(In x) { return matmul(x[0], x[1]); }

std::vector<Case> term_cases() {
  return {{"ragged_product", {{{1540, 1100}}, {{1100, 1476}}}, product},
          {"stacked_product",
           {{{3, 1028, 772}}, {{3, 772, 516}}, {{516}}},
           [](In x) { return tanh(product(x) * 0.1 + x[2]); }},
          {"transposed_product",
           {{{1024, 1024}}, {{1024, 1024}}},
           [](In x) { return matmul(transpose(x[0]), transpose(x[1])); }},
          conv_case("wide_conv", {6, 100, 37, 41}, {124, 100, 3, 3}, {.padding = {1, 2}, .dilation = {1, 2}}),
          conv_case("strided_conv", {8, 64, 61, 64}, {128, 64, 3, 3}, {.stride = {2}, .padding = {1}}),
          conv_case("volume_conv", {1, 64, 18, 20, 22}, {128, 64, 3, 3, 3}, {.padding = {1}})};
}

std::vector<Case> picture_cases() {
  return {conv_case("stem", {2, 3, 23, 21}, {64, 3, 7, 7}, {.stride = {2}, .padding = {3}}),
          conv_case("patches", {2, 3, 16, 24}, {16, 3, 8, 8}, {.stride = {8}}),
          conv_case("head", {2, 32, 13, 15}, {3, 32, 3, 5}, {.padding = {0, 1, 2, 5}, .dilation = {2, 1}}),
          conv_case("scan", {2, 1, 7, 8, 9}, {16, 1, 3, 3, 3}, {.stride = {1, 2, 1}, .padding = {1}}),
          conv_case("sound", {3, 16, 301}, {1, 16, 7}, {.padding = {3}}),
          {"transposed_to_picture", {{{2, 32, 9, 11}}, {{32, 3, 4, 4}}, {{3}}}, [](In v) {
             return conv_transpose(v[0], v[1], v[2], {.stride = {2}, .padding = {1}});
           }}};
}

/// Behind a pool, so that the channels are last.
std::vector<Case> lookup_cases() {
  const auto image_case = [](const std::string& name, auto layer) -> Case {
    return {name, {{{2, 8, 10, 8}}}, [=](In x) { return layer(avgpool2d(x[0], {.window = {2}, .stride = {1}})); }};
  };
  const auto padded = [](PadMode mode) {
    return [=](const Value& x) { return pad(x, {0, 0, 1, 1}, {0, 0, 0, 2}, {mode}); };
  };
  return {image_case("mirrored", padded(PadMode::Reflect)), image_case("edged", padded(PadMode::Edge)),
          image_case("enlarged", [](const Value& x) { return resize(x, {36, 17}, {ResizeMode::Linear}); }),
          image_case("shrunk", [](const Value& x) { return resize(x, {4, 5}, {ResizeMode::Linear}); }),
          image_case("repeated", [](const Value& x) { return resize(x, {14, 15}, {ResizeMode::Nearest}); })};
}

std::vector<Case> normed_cases() {
  const std::vector<conformance::Data> operands{{{3, 16, 9, 11}}, {{16}}, {{16}}};
  const auto pooled = [](const Value& x) { return avgpool2d(x, {.window = {2}, .stride = {1}}); };
  return {
      {"batch_norm_and_silu", operands, [=](In x) { return pooled(silu(batch_norm_training(x[0], x[1], x[2]).y)); }},
      {"group_norm_and_gelu", operands, [=](In x) { return pooled(gelu(group_norm(x[0], x[1], x[2], {4}))); }}};
}

/// As Swin spells it: a bias for each head, and a mask for each of a picture's windows.
Case windows_case(int64_t pictures) {
  constexpr int64_t kWindows = 4, kHeads = 3, kPlaces = 25;
  const Shape heads{pictures * kWindows, kHeads, kPlaces, 32};
  return {"windows",
          {{heads}, {heads}, {heads}, {{kHeads, kPlaces, kPlaces}}, {{kWindows, 1, kPlaces, kPlaces}}},
          [=](In x) {
            const Value scores = matmul(x[0], transpose(x[1])) * 0.25 + x[3];
            const Value masked = reshape(scores, {pictures, kWindows, kHeads, kPlaces, kPlaces}) + x[4];
            return matmul(softmax(reshape_like(masked, scores)), x[2]);
          }};
}

TEST(CudaLayers, OnlyHopperMultipliesByTermsAndOnlyInTrueF32) {
  for (const Case& row : term_cases()) {
    const Graph graph = with_gradients(row, DType::F32);
    EXPECT_EQ(count_steps(lowered(graph, PrecisionPolicy::AlwaysF32, kHopper), "by terms"), 3) << row.name;
    EXPECT_EQ(count_steps(lowered(graph), "by terms"), 0) << row.name;
    EXPECT_EQ(count_steps(lowered(graph, PrecisionPolicy::AutoMixedBf16, kHopper), "by terms"), 0) << row.name;
  }
}

TEST(CudaLayers, APicturesChannelsAreUnfoldedInAllThreePasses) {
  std::set<std::string> sources;
  for (const Case& row : picture_cases()) {
    LoweredGraph graph = lowered(with_gradients(row, DType::BF16));
    EXPECT_EQ(count_steps(graph, "conv"), 0) << row.name;
    EXPECT_EQ(count_steps(graph, "fold") - count_steps(graph, "unfold"), 1) << row.name;
    if (row.name == "head") sources = sources_of(graph);
  }
  if (!nvrtc_problem()) compile_together(sources);
}

TEST(CudaLayers, ResizingAndPaddingNeedNoScatterAndKeepTheirGradients) {
  for (const Case& row : lookup_cases()) {
    const Graph graph = with_gradients(row, DType::F32);
    const Graph fitted = fit_lookups(lower(graph, cuda_backend(), PrecisionPolicy::AlwaysF32));
    const Feeds feeds = feeds_for(row, graph, DType::F32);
    EXPECT_EQ(count_steps(lowered(graph), "scatter"), 0) << row.name;
    EXPECT_TRUE(close(run(Device::Reference, fitted, feeds), run(Device::Reference, graph, feeds))) << row.name;
  }
}

TEST(CudaLayers, ATableThatIsReadTwiceHasOneGradientInMemory) {
  const Shape table{1 << 20, 64};
  const Case row{"", {{table}, {{9}, DType::I64}, {{9}, DType::I64}}, [](In x) {
                   return gather(x[0], x[1]) * gather(x[0], x[2]);
                 }};
  // The arena also holds the input and the output.
  EXPECT_LT(lowered(with_gradients(row, DType::F32)).plan.arena_bytes, 2.5 * TensorType{table}.byte_count());
}

TEST(CudaLayers, WhatLiesBetweenANormAndItsActivationIsNotKept) {
  for (const Case& row : normed_cases()) {
    const Plan plan = lowered(with_gradients(row, DType::BF16)).plan;
    const auto activation = std::ranges::find_if(plan.steps, [](const Plan::Step& step) {
      return step.kernel.find("sigmoid") != std::string::npos || step.kernel.find("gelu") != std::string::npos;
    });
    ASSERT_NE(activation, plan.steps.end());
    EXPECT_EQ(activation->results.size(), 1) << row.name;
  }
}

TEST(CudaLayers, AMaskForEachWindowIsNotRepeatedForEachPicture) {
  const Case row = windows_case(2);
  const Graph graph = row.graph();
  const Plan plan = lowered(graph).plan;
  const auto attention = std::ranges::find(plan.steps, "attention", &Plan::Step::kernel);
  ASSERT_NE(attention, plan.steps.end());
  EXPECT_EQ(attention->operands.back().shape.element_count(), 4 * 3 * 25 * 25);
  EXPECT_TRUE(close(run(Device::Cpu, graph, row.feeds()), run(Device::Reference, graph, row.feeds())));
}

/// The samples have no padding, some at the end, some at the start, and only padding.
Case padded_case(const std::string& name, double hidden) {
  constexpr int64_t kLength = 328;
  return {name, {{{4, kLength, 4, 64}}, {{4, kLength, 2, 64}}, {{4, kLength, 2, 64}}}, [=](In x) {
            std::vector<float> bias = Tensor::normal({4, kLength}, 1).to_vector<float>();
            std::fill(bias.begin() + kLength + 70, bias.begin() + 2 * kLength + 270, hidden);
            std::fill(bias.begin() + 3 * kLength, bias.end(), hidden);
            return attention(x[0], x[1], x[2], AttentionLayout::BSHD,
                             {.bias = x[0].graph().constant(Tensor(bias, {4, 1, 1, kLength}))});
          }};
}

/// The bias hides distant keys, is huge where a causal mask hides it, and hides all in the rows from `first_hidden` on.
Case biased_case(const std::string& name, const Shape& bias, bool is_causal, int64_t first_hidden = INT32_MAX) {
  constexpr int64_t kLength = 328;
  return {name, {{{3, kLength, 4, 64}}, {{3, kLength, 2, 64}}, {{3, kLength, 2, 64}}}, [=](In x) {
            Tensor entries = Tensor::normal(bias, 1);
            int64_t index = 0;
            for (float& entry : entries.mutable_data<float>()) {
              const int64_t row = index / kLength, ahead = index++ % kLength - row % kLength;
              if (is_causal && ahead > 0) entry += 8.F * static_cast<float>(ahead);
              if (ahead < -200 || row >= first_hidden) entry = -HUGE_VALF;
            }
            return attention(x[0], x[1], x[2], AttentionLayout::BSHD,
                             {.causal = is_causal, .bias = cast(x[0].graph().constant(entries), x[0].dtype())});
          }};
}

/// The hidden keys' scores are in the millions, and the others' as usual.
Case huge_hidden_keys_case() {
  const Shape shape{2, 264, 2, 64};
  return {"huge_hidden_keys", {{shape}, {shape}, {shape}}, [](In x) {
            Graph& graph = x[0].graph();
            const Value is_seen = graph.iota({1, 264, 1, 1}, 1) < 200,
                        one = graph.full({1, 264, 1, 1}, 1, x[0].dtype());
            const Value keys = x[1] * where(is_seen, one / 128, one * 8192);
            const Value bias = reshape(where(is_seen, one * 0, -HUGE_VAL), {1, 1, 1, 264});
            return attention(x[0] * 128, keys, x[2], AttentionLayout::BSHD, {.bias = bias});
          }};
}

const std::vector<Case>& all_cases() {
  static const std::vector<Case> cases = [] {
    std::vector<Case> all{{"shared_bias",
                           {{{96, 25, 12, 32}}, {{96, 29, 12, 32}}, {{96, 29, 12, 32}}, {{1, 12, 25, 29}}},
                           [](In x) { return attention(x[0], x[1], x[2], AttentionLayout::BSHD, {.bias = x[3]}); }}};
    all.push_back(padded_case("padded_by_lowest", std::numeric_limits<float>::lowest()));
    all.push_back(padded_case("padded_by_infinity", -HUGE_VAL));
    all.push_back(huge_hidden_keys_case());
    all.push_back(biased_case("biased_by_head", {1, 4, 328, 328}, false));
    all.push_back(biased_case("biased_by_head_and_causal", {1, 4, 328, 328}, true));
    all.push_back(biased_case("biased_by_head_and_key", {1, 4, 1, 328}, false));
    all.push_back(biased_case("biased_by_sample_with_hidden_rows", {3, 1, 328, 328}, false, 900));
    all.push_back(biased_case("biased_alike_with_hidden_rows", {1, 1, 328, 328}, true, 300));
    all.push_back(biased_case("biased_throughout", {3, 4, 328, 328}, false));
    for (const std::vector<Case>& kind : {picture_cases(), lookup_cases(), normed_cases()})
      all.insert(all.end(), kind.begin(), kind.end());
    return all;
  }();
  return cases;
}

class LayersOnACard : public OnACard, public ::testing::WithParamInterface<size_t> {};

TEST_P(LayersOnACard, MatchCpu) { expect_like_cpu(all_cases()[GetParam()]); }

INSTANTIATE_TEST_SUITE_P(Cases, LayersOnACard, ::testing::Range(size_t{0}, all_cases().size()),
                         [](const auto& info) { return all_cases()[info.param].name; });

Feeds in_f64(Feeds feeds) {
  for (Feed& feed : feeds) feed.value = feed.value.tensor.cast(DType::F64);
  return feeds;
}

/// The largest relative error in f32 of the value and the gradients, which the card also computes in f64.
double error_in_f32(const Case& row) {
  const Graph graph = with_gradients(row, DType::F32);
  const Feeds feeds = feeds_for(row, graph, DType::F32);
  const std::vector<Tensor> exact = run(Device::Cuda, with_gradients(row, DType::F64), in_f64(feeds));
  const CompiledGraph compiled = Session(Device::Cuda).compile(graph);
  compiled.run(feeds);
  const std::vector<Tensor> replayed = compiled.run(feeds);
  double largest = 0;
  for (size_t i = 0; i < exact.size(); ++i)
    if (const double error = relative_error(replayed[i], exact[i]); !(error <= largest)) largest = error;
  return largest;
}

class TermsOnACard : public OnACard, public ::testing::WithParamInterface<size_t> {};

TEST_P(TermsOnACard, KeepTheDigitsOfF32) { EXPECT_LT(error_in_f32(term_cases()[GetParam()]), 1e-6); }

INSTANTIATE_TEST_SUITE_P(Cases, TermsOnACard, ::testing::Range(size_t{0}, term_cases().size()),
                         [](const auto& info) { return term_cases()[info.param].name; });

TEST_F(OnACard, LongSumsOfOneSignDoNotDrift) {
  EXPECT_LT(error_in_f32({"product", {{{256, 65536}, DType::F32, 1, 2}, {{65536, 256}, DType::F32, 1, 2}}, product}),
            1e-6);
  const Shape heads{1, 4096, 1, 64};
  const Case row{"attention", {{heads}, {heads}, {heads, DType::F32, 1, 2}}, [](In x) {
                   return attention(x[0], x[1], x[2], AttentionLayout::BSHD, MaskKind::Causal);
                 }};
  const Tensor exact = run(Device::Cuda, row.graph(DType::F64), in_f64(row.feeds()))[0];
  EXPECT_LT(relative_error(run(Device::Cuda, row.graph(), row.feeds())[0], exact), 2e-6);
}

TEST_F(OnACard, ALargeProductInF32KeepsEveryBitAndItsInfinities) {
  constexpr int64_t kSide = 1024;
  const Graph graph = Case{"", {{{kSide, kSide}}, {{kSide, kSide}}}, product}.graph();
  std::vector<float> identity(kSide * kSide), values = Tensor::normal({kSide, kSide}, 1).to_vector<float>();
  for (int64_t i = 0; i < kSide; ++i) identity[i * kSide + i] = 1;
  values[5] = std::numeric_limits<float>::lowest();
  const auto multiply = [&](const Tensor& right) {
    return run(Device::Cuda, graph, {{"0", Tensor(values, {kSide, kSide})}, {"1", right}})[0].to_vector<float>();
  };
  EXPECT_TRUE(multiply(Tensor(identity, {kSide, kSide})) == values);

  values[kSide] = -INFINITY, values[2 * kSide] = NAN;
  const std::vector<float> sums = multiply(Tensor::full({kSide, kSide}, 0.5F));
  EXPECT_EQ(sums[kSide], -INFINITY);
  EXPECT_TRUE(std::isnan(sums[2 * kSide]));
  EXPECT_TRUE(std::isfinite(sums[0]) && std::isfinite(sums[3 * kSide]));
}

}  // namespace
}  // namespace cotan::cuda
