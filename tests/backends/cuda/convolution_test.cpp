// Convolution on CUDA: cotan's depthwise kernels, and what true f32 asks of every kernel.
#include <cmath>

#include "backends/cuda/nvrtc.h"
#include "backends/cuda/on_a_card.h"
#include "support/cuda.h"

namespace cotan::cuda {
namespace {

using namespace cotan::testing;
using In = const Values&;

Case depthwise_case(const std::string& name, const Shape& x, const Ints& window, ConvOptions options) {
  Ints w{x[1], 1};
  w.insert(w.end(), window.begin(), window.end());
  options.groups = x[1];
  return conv_case(name, x, w, options);
}

const std::vector<Case>& depthwise_cases() {
  static const std::vector<Case> cases = {
      depthwise_case("large_window", {3, 96, 28, 28}, {7, 7}, {.padding = {3}}),
      depthwise_case("many_strips", {16, 16, 112, 112}, {3, 3}, {.padding = {1}}),
      depthwise_case("strided", {2, 72, 29, 23}, {5, 5}, {.stride = {2}, .padding = {2}}),
      depthwise_case("uneven", {2, 6, 17, 31}, {2, 4}, {.stride = {2, 3}, .padding = {0, 2, 1, 5}}),
      depthwise_case("stride_past_window", {2, 8, 13, 22}, {1, 2}, {.stride = {3, 4}}),
      depthwise_case("dilated", {2, 35, 19, 41}, {3, 3}, {.stride = {2, 1}, .padding = {3}, .dilation = {2, 3}}),
      depthwise_case("window_past_image", {5, 40, 3, 2}, {7, 7}, {.padding = {3}}),
      depthwise_case("dilation_past_image", {2, 8, 9, 9}, {3, 3}, {.padding = {12}, .dilation = {12}}),
      depthwise_case("causal_line", {3, 64, 301}, {31}, {.padding = {30, 0}}),
      depthwise_case("long_line", {2, 6, 200}, {75}, {.padding = {37}}),
      depthwise_case("volume", {2, 12, 7, 9, 11}, {3, 3, 3}, {.stride = {2, 1, 2}, .padding = {1}}),
      conv_case("multiplied", {2, 10, 15, 13}, {30, 1, 3, 5}, {.stride = {2, 1}, .padding = {1}, .groups = 10}),
      {"transposed",
       {{{2, 24, 9, 11}}, {{24, 1, 4, 4}}, {{24}}},
       [](In v) { return conv_transpose(v[0], v[1], v[2], {.stride = {2}, .padding = {1}, .groups = 24}); }},
      {"with_epilogues",
       {{{2, 32, 14, 14}}, {{32, 1, 3, 3}}, {{32}}},
       [](In v) { return silu(conv(silu(v[0]), v[1], v[2], {.padding = {1}, .groups = 32})) + v[0]; }},
  };
  return cases;
}

TEST(CudaDepthwise, OwnKernelsTakeAllThreePassesAndCompile) {
  std::set<std::string> sources;
  for (const Case& row : depthwise_cases()) {
    LoweredGraph graph = lowered(with_gradients(row, DType::BF16));
    const auto is_depthwise = [](const Plan::Step& step) { return step.kernel.starts_with("depthwise_"); };
    EXPECT_EQ(std::ranges::count_if(graph.plan.steps, is_depthwise), 3) << row.name;
    if (row.name == "uneven" || row.name == "with_epilogues") sources.merge(sources_of(graph));
  }
  if (!nvrtc_problem()) compile_together(sources);
}

class DepthwiseOnACard : public OnACard, public ::testing::WithParamInterface<size_t> {};

TEST_P(DepthwiseOnACard, MatchesCpu) { expect_like_cpu(depthwise_cases()[GetParam()]); }

INSTANTIATE_TEST_SUITE_P(Cases, DepthwiseOnACard, ::testing::Range(size_t{0}, depthwise_cases().size()),
                         [](const auto& info) { return depthwise_cases()[info.param].name; });

/// Some go to cotan's kernels. For several of the others, cuDNN also has Winograd's method or an FFT.
const std::vector<Case>& f32_cases() {
  static const std::vector<Case> cases = {
      conv_case("small", {1, 64, 14, 14}, {64, 64, 3, 3}, {.padding = {1}}),
      conv_case("large", {96, 128, 28, 28}, {128, 128, 3, 3}, {.padding = {1}}),
      conv_case("five_wide", {8, 66, 30, 30}, {64, 66, 5, 5}, {.padding = {2}}),
      conv_case("eleven_wide", {8, 34, 30, 30}, {32, 34, 11, 11}, {.padding = {5}}),
      conv_case("stem", {1, 3, 64, 64}, {64, 3, 7, 7}, {.stride = {2}, .padding = {3}}),
      conv_case("grouped", {8, 128, 28, 28}, {128, 4, 3, 3}, {.padding = {1}, .groups = 32}),
      depthwise_case("depthwise", {2, 32, 19, 19}, {5, 5}, {.padding = {2}}),
  };
  return cases;
}

/// The feeds with the middle element of one entry's first channel replaced.
Feeds with_element(Feeds feeds, const std::string& name, float value) {
  Feed& feed = *std::ranges::find(feeds, name, &Feed::name);
  const Shape shape = feed.value.tensor.shape();
  std::vector<float> elements = feed.value.tensor.to_vector<float>();
  elements[shape[2] / 2 * shape[3] + shape[3] / 2] = value;
  feed.value = Tensor(elements, shape);
  return feeds;
}

class TrueF32OnACard : public OnACard, public ::testing::WithParamInterface<size_t> {};

TEST_P(TrueF32OnACard, KeepsEveryDigitAndNoValueSpreadsBeyondItsWindows) {
  const Case& row = f32_cases()[GetParam()];
  const Graph graph = with_gradients(row, DType::F32);
  const CompiledGraph compiled = Session(Device::Cuda).compile(graph);
  const Feeds feeds = feeds_for(row, graph, DType::F32);
  const std::vector<Tensor> clean = compiled.run(feeds), exact = run(Device::Cpu, graph, feeds);
  for (size_t i = 0; i < clean.size(); ++i) EXPECT_LT(relative_error(clean[i], exact[i]), 1e-5) << "output " << i;

  // With ones for all else, an element moves just those results that depend on it.
  Feeds ones = feeds;
  for (Feed& feed : ones) feed.value = Tensor::full(feed.value.tensor.shape(), 1.F);
  const std::vector<Tensor> level = compiled.run(ones);
  for (const char* name : {"0", "d_output"}) {
    const std::vector<Tensor> raised = compiled.run(with_element(ones, name, 1000));
    for (const float spoiler : {NAN, 1e30F}) {
      const std::vector<Tensor> spoiled = compiled.run(with_element(feeds, name, spoiler));
      for (size_t i = 0; i < clean.size(); ++i) {
        const auto before = level[i].to_vector<float>(), after = raised[i].to_vector<float>();
        const auto wanted = clean[i].to_vector<float>(), got = spoiled[i].to_vector<float>();
        size_t misplaced = 0;
        for (size_t at = 0; at < got.size(); ++at)
          misplaced += (after[at] - before[at] > 500) == (std::abs(got[at] - wanted[at]) < 0.1);
        EXPECT_EQ(misplaced, 0) << spoiler << " in " << name << ", output " << i;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cases, TrueF32OnACard, ::testing::Range(size_t{0}, f32_cases().size()),
                         [](const auto& info) { return f32_cases()[info.param].name; });

}  // namespace
}  // namespace cotan::cuda
