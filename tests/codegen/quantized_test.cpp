// Block-quantized weights on CUDA and WebGPU: every coding in each kernel, and what stays on the device.
#include "codegen/quantized.h"

#include <cmath>

#include "backends/cuda/backend.h"
#include "backends/cuda/nvrtc.h"
#include "backends/cuda/rewrites.h"
#include "compiler/hoisting.h"
#include "compiler/pipeline.h"
#include "cotan/transforms.h"
#include "ops/integer.h"
#include "ops/quantized.h"
#include "support/cuda.h"
#include "support/testing.h"

namespace cotan {
namespace {

using namespace cotan::testing;
using conformance::Case;
using conformance::Data;
using In = const Values&;

struct Stored {
  QuantizedAttributes attributes;
  std::vector<Data> operands;
};

Stored in_blocks(BlockFormat format, int64_t rows, int64_t depth) {
  const BlockLayout& layout = layout_of(format);
  return {{format, depth, 32}, {{{rows, depth / layout.weights * layout.bytes}, DType::U8, 0, 256, format}}};
}

Stored in_groups(const GroupCoding& coding, int64_t rows, int64_t depth, DType zeros = DType::U8) {
  const int64_t groups = (depth + coding.group - 1) / coding.group;
  Stored stored{
      {coding, depth, 32},
      {{{rows, groups * coding.group * coding.bits / 8}, DType::U8, 0, 256}, {{rows, groups}, DType::F32, -0.1, 0.1}}};
  if (!coding.zero) stored.operands.push_back({{rows, groups}, zeros, zeros == DType::U8 ? 0. : -3., 4});
  return stored;
}

/// The rows are an odd number of blocks, so that they start at every alignment, and outlast a group's first turn.
std::vector<Stored> every_coding(int64_t rows) {
  std::vector<Stored> all;
  for (const BlockLayout& layout : block_layouts())
    all.push_back(in_blocks(layout.format, rows, layout.weights == 32 ? 139 * 32 : 17 * 256));
  all.push_back(in_groups({.zero = 8}, rows, 4256));
  all.push_back(in_groups({.group = 128}, rows, 4300));
  all.push_back(in_groups({.group = 16, .is_signed = true}, rows, 1001, DType::I8));
  all.push_back(in_groups({.group = 12, .highest_first = true}, rows, 90, DType::F32));
  all.push_back(in_groups({.group = 6, .zero = 3}, rows, 35));
  all.push_back(in_groups({.group = 64, .highest_first = true, .zero = 0, .codebook = Codebook::Nf4}, rows, 640));
  all.push_back(in_groups({.group = 24, .codebook = Codebook::Fp4}, rows, 100, DType::F32));
  all.push_back(in_groups({.bits = 2, .group = 64}, rows, 700));
  all.push_back(in_groups({.bits = 2, .group = 4, .is_signed = true, .highest_first = true, .zero = 0}, rows, 50));
  all.push_back(in_groups({.bits = 8, .group = 32}, rows, 330));
  all.push_back(in_groups({.bits = 8, .group = 7, .is_signed = true}, rows, 30, DType::F32));
  return all;
}

Case product_case(const Stored& w, int64_t rows) {
  Case row{describe(w.attributes), {{{rows, w.attributes.depth}}, {{w.operands[0].shape[0]}}}, [=](In v) {
             return relu(quantized_matmul(v[0], {{v.begin() + 2, v.end()}, w.attributes}) + v[1]);
           }};
  row.operands.insert(row.operands.end(), w.operands.begin(), w.operands.end());
  return row;
}

/// With all but the first operand as parameters.
Graph frozen(const Case& row) {
  Graph graph;
  Values operands;
  for (const auto& [name, value] : row.feeds())
    operands.push_back(operands.empty() ? graph.input(name, value.tensor.shape(), value.tensor.dtype())
                                        : graph.param(name, value.tensor));
  graph.set_outputs({row.build(operands)});
  return graph;
}

void for_each_gpu(const std::function<void(Device)>& body) {
  for_each_device([&](Device device) {
    if (device == Device::Cuda || device == Device::Gpu) body(device);
  });
}

void expect_like_reference(Device device, const Graph& graph, const Feeds& feeds, double tolerance) {
  const std::vector<Tensor> results = run(device, graph, feeds);
  const std::vector<Tensor> exact = run(Session(Device::Reference).with_policy(PrecisionPolicy::F64), graph, feeds);
  for (size_t i = 0; i < results.size(); ++i)
    EXPECT_LT(cuda::relative_error(results[i], exact[i]), tolerance) << "output " << i;
}

TEST(QuantizedOnGpus, EveryCodingDecodesAsOnTheHost) {
  for_each_gpu([](Device device) {
    if (!is_affordable(device)) return;  // the conformance table has each format at one size
    for (const Stored& w : every_coding(5)) {
      const Case row{"", w.operands, [&](In v) { return decode({v, w.attributes}, DType::F32); }};
      const Tensor expected = run(Device::Reference, row.graph(), row.feeds())[0];
      // WGSL lets a driver fuse the scale with the minimum.
      EXPECT_TRUE(holds(run(device, row.graph(), row.feeds())[0], expected.to_vector<double>(),
                        device == Device::Cuda ? 0 : 0x1p-22))
          << describe(w.attributes);
    }
  });
}

TEST(QuantizedOnGpus, EveryCodingMultipliesFewRows) {
  for_each_gpu([](Device device) {
    if (!is_affordable(device)) return;
    int64_t turn = 0;
    for (const Stored& w : every_coding(37)) {
      constexpr std::pair<DType, double> kTypes[] = {{DType::F32, 1e-6}, {DType::F16, 0x1p-9}, {DType::BF16, 0x1p-6}};
      for (const auto& [floats, tolerance] : kTypes) {
        constexpr int64_t kRows[] = {1, 2, 1, 3, 7, 1, 11, 4};
        const Case row = product_case(w, kRows[turn++ % std::ssize(kRows)]);
        SCOPED_TRACE(fmt::format("{} rows of {} by {}", row.operands[0].shape[0], floats, row.name));
        expect_like_reference(device, row.graph(floats), row.feeds(floats), tolerance);
      }
    }
  });
}

Case rounding_case(Stored w) {
  w.attributes.activation_bits = 8;
  return product_case(w, 1);
}

TEST(QuantizedOnGpus, OneRowIsRoundedTo16BitsAtMost) {
  for_each_gpu([](Device device) {
    if (!is_affordable(device)) return;
    std::vector<Stored> matrices = every_coding(560);
    // In these a block of CUDA's kernel goes round its stages, or has the most threads, or the most rows.
    matrices.push_back(in_blocks(BlockFormat::Q6_K, 20008, 768));
    matrices.push_back(in_blocks(BlockFormat::Q4_0, 1912, 14368));
    matrices.push_back(in_blocks(BlockFormat::Q8_0, 7, 32768));
    matrices.push_back(in_groups({.group = 16}, 140016, 200));
    for (const Stored& w : matrices) {
      const Case row = rounding_case(w);
      SCOPED_TRACE(row.name);
      const Feeds feeds = row.feeds();
      const Tensor expected = run(Device::Cpu, product_case(w, 1).graph(), feeds)[0];
      EXPECT_LT(cuda::relative_error(run(device, row.graph(), feeds)[0], expected), 5e-5);
      EXPECT_LT(cuda::relative_error(run(device, frozen(row), {feeds[0]})[0], expected), 5e-5);
    }
  });
}

TEST(QuantizedOnGpus, OneRowKeepsItsRangeAndPassesNanOn) {
  const Stored w = in_blocks(BlockFormat::Q4_0, 8, 96);
  const Case row{"", {{{1, 96}}, w.operands[0]}, [](In v) { return quantized_matmul(v[0], v[1], BlockFormat::Q4_0); }};
  for_each_gpu([&](Device device) {
    const CompiledGraph compiled = Session(device).compile(row.graph());
    Feeds feeds = row.feeds();
    const auto product_with = [&](float scale, float one_element) {
      std::vector<float> x = Tensor::normal({96}, 1).to_vector<float>();
      for (float& element : x) element *= scale;
      x[40] = one_element;
      feeds[0].value = Tensor(x, {1, 96});
      return compiled.run(feeds)[0];
    };
    for (const float scale : {1e-25F, 1e30F}) {
      const Tensor result = product_with(scale, 0);
      const Tensor expected = run(Session(Device::Reference).with_policy(PrecisionPolicy::F64), row.graph(), feeds)[0];
      EXPECT_LT(cuda::relative_error(result, expected), 5e-5) << scale;
    }
    EXPECT_TRUE(holds(product_with(0, 0), std::vector<double>(8)));
    EXPECT_TRUE(holds(product_with(1, NAN), std::vector<double>(8, NAN)));
    for (const float sum : product_with(1, INFINITY).to_vector<float>()) EXPECT_FALSE(std::isfinite(sum));
  });
}

TEST(QuantizedOnGpus, CudasKernelsAssembleForOldAndNewCards) {
  if (const auto problem = cuda::nvrtc_problem()) GTEST_SKIP() << "NVRTC " << *problem;
  const Graph graph = rounding_case(in_groups({.group = 32}, 16, 96)).graph();
  for (const cuda::CardFacts& card :
       {cuda::CardFacts{"T4", 75, 40, 64 << 10}, {"H100", 90, 132, 227 << 10}, {"RTX 5090", 120, 170, 99 << 10}}) {
    const std::string source = *sources_of(cuda::lowered(graph, PrecisionPolicy::AlwaysF32, card)).begin();
    EXPECT_NE(source.find("RoundedSpan"), std::string::npos) << card.name;
    EXPECT_FALSE(cuda::compile(source, *cuda::nvrtc_target(card.architecture)).empty());
  }
}

TEST(QuantizedOnGpus, ManyRowsAndTheGradientTakeTheWeightsInParts) {
  const Case row = product_case(in_groups({.group = 16}, 45, 40), 5);
  const Graph graph = cuda::with_gradients(row, DType::F32);
  const Graph in_parts = fit_quantized(graph, {.most_decoded_bytes = 32 * 40 * sizeof(float)});
  EXPECT_EQ(count_nodes(in_parts, OpKind::DecodeWeights), 4);
  const Feeds feeds = cuda::feeds_for(row, graph, DType::F32);
  const std::vector<Tensor> expected = run(Device::Reference, graph, feeds);
  EXPECT_TRUE(close(run(Device::Reference, in_parts, feeds), expected, 1e-5));
  for_each_gpu([&](Device device) {
    if (is_affordable(device)) {
      EXPECT_TRUE(close(run(device, in_parts, feeds), expected, 1e-5));
    }
  });
}

TEST(QuantizedOnGpus, ABadRowOfAnEmbeddingIsReportedAndChangesNoParameter) {
  Graph graph;
  const Value bytes = graph.param("w", Case{"", in_blocks(BlockFormat::Q8_0, 5, 32).operands}.feeds()[0].value.tensor);
  const Value rows = quantized_gather(bytes, graph.input("ids", {1}, DType::I64), BlockFormat::Q8_0);
  const Value steps = graph.param("steps", Tensor::zeros({}));
  graph.update(steps, steps + 1);
  graph.set_outputs({rows});
  for_each_gpu([&](Device device) {
    const CompiledGraph compiled = Session(device).compile(graph);
    const auto look_up = [&](int64_t id) {
      compiled.run({{"ids", Tensor::full({1}, id, DType::I64)}})[0].to(Device::Cpu);
    };
    look_up(-5);
    EXPECT_TRUE(fails_with("out of range", [&] { look_up(5); }));
    EXPECT_EQ(compiled.param("steps").item<float>(), 1);
  });
}

Case integer_case(const Data& left, const Data& right, const Shape& left_zeros, const Shape& right_zeros,
                  const std::optional<WindowAttributes>& window = {}) {
  const auto any = [](const Shape& shape, DType dtype) {
    const auto [lowest, highest] = range_of(dtype);
    return Data{shape, dtype, static_cast<double>(lowest), highest + 1.};
  };
  return {fmt::format("{} by {}", left.shape, right.shape),
          {any(left.shape, left.dtype), any(right.shape, right.dtype), any(left_zeros, left.dtype),
           any(right_zeros, right.dtype)},
          [=](In v) {
            const Codes a{v[0], v[2]}, b{v[1], v[3]};
            return (window ? integer_conv(a, b, *window) : integer_matmul(a, b)) + 1;
          }};
}

TEST(QuantizedOnGpus, IntegerProductsAreExactInEveryTileAndAlignment) {
  using enum DType;
  const auto window = [](int64_t side, int64_t stride, int64_t groups) {
    return WindowAttributes{{side, side}, {stride, stride}, {1, 1}, {side / 2, side / 2}, {side / 2, side / 2}, groups};
  };
  const Case cases[] = {
      integer_case({{1, 4112}, U8}, {{4112, 70}, I8}, {}, {70}),
      integer_case({{390, 300}, I8}, {{300, 410}, I8}, {390, 1}, {}),
      integer_case({{3, 500, 34}, U8}, {{3, 34, 452}, U8}, {3, 1, 1}, {452}),
      integer_case({{2, 3, 41, 39}, U8}, {{32, 3, 7, 7}, I8}, {}, {32, 1, 1, 1}, window(7, 2, 1)),
      integer_case({{2, 64, 9, 11}, I8}, {{24, 64, 3, 3}, U8}, {}, {}, window(3, 1, 1)),
      integer_case({{1, 72, 9, 11}, U8}, {{10, 36, 3, 3}, I8}, {}, {10, 1, 1, 1}, window(3, 2, 2)),
      integer_case({{1, 320, 5, 5}, U8}, {{48, 320, 1, 1}, I8}, {}, {48, 1, 1, 1}, window(1, 1, 1)),
      integer_case({{1, 32, 19, 19}, U8}, {{32, 1, 17, 17}, I8}, {}, {32, 1, 1, 1}, window(17, 1, 32))};
  for_each_gpu([&](Device device) {
    if (!is_affordable(device)) return;  // the conformance table has small ones
    for (const Case& row : cases) {
      const Tensor expected = run(Device::Reference, row.graph(), row.feeds())[0];
      EXPECT_TRUE(close(run(device, row.graph(), row.feeds())[0], expected)) << row.name;
      EXPECT_TRUE(close(run(device, frozen(row), {row.feeds()[0]})[0], expected)) << row.name;
    }
  });
}

HoistedGraph hoisted_for_cuda(const Graph& graph, PrecisionPolicy policy = PrecisionPolicy::AlwaysF32) {
  return hoist(cuda::prepare_for({}, lower(graph, cuda_backend(), policy)));
}

size_t hoisted_bytes(const HoistedGraph& split) {
  size_t bytes = 0;
  for (const Graph::Output& output : split.prologue.outputs()) bytes += split.prologue.type(output.id).byte_count();
  return bytes;
}

TEST(QuantizedOnGpus, NoWiderCopyOfTheWeightsIsKept) {
  constexpr int64_t kSide = 160;
  const Data x{{100, kSide}}, codes{{kSide, kSide}, DType::I8, -128, 128}, scales{{kSide}};
  const Stored w = in_blocks(BlockFormat::Q8_0, kSide, kSide);
  const Case cases[] = {
      product_case(w, 1),
      product_case(w, 100),
      {"dequantize", {x, w.operands[0]}, [](In v) { return matmul(v[0], dequantize(v[1], BlockFormat::Q8_0)); }},
      {"dequantize_linear", {x, codes, scales}, [](In v) { return matmul(v[0], dequantize_linear({v[1]}, v[2])); }}};
  for (const Case& row : cases) {
    for (const PrecisionPolicy policy : {PrecisionPolicy::AlwaysF32, PrecisionPolicy::AutoMixedBf16})
      EXPECT_LT(hoisted_bytes(hoisted_for_cuda(frozen(row), policy)), 2 * kSide * kSide) << row.name;
    const Graph graph = frozen(row);
    for_each_gpu([&](Device device) {
      if (is_affordable(device)) expect_like_reference(device, graph, {row.feeds()[0]}, 1e-6);
    });
  }
}

TEST(QuantizedOnGpus, TrainingHoldsFewDecodedLayersAtOnce) {
  constexpr int64_t kLayers = 120, kSide = 2048, kLayerBytes = kSide * kSide * sizeof(float);
  Graph graph;
  Value x = graph.input("x", {64, kSide});
  for (int layer = 0; layer < kLayers; ++layer) {
    const Value bytes = graph.param(fmt::format("w{}", layer), {kSide, kSide / 32 * 18}, DType::U8);
    x = gelu(quantized_matmul(x, bytes, BlockFormat::Q4_0));
  }
  graph.set_outputs({sum(x)});
  const HoistedGraph split = hoisted_for_cuda(grad_with_loss(graph, {"x"}));
  EXPECT_LT(cuda::lower_graph(split.main, {}).plan.arena_bytes, kLayers / 8 * kLayerBytes);
}

TEST(QuantizedOnGpus, AMixedPolicyDecodesTo16Bits) {
  const Graph graph = frozen(product_case(in_blocks(BlockFormat::Q4_K, 64, 256), 100));
  const Plan plan = cuda::lowered(graph, PrecisionPolicy::AutoMixedBf16).plan;
  const auto decoding = std::ranges::find(plan.steps, "decode_weights", &Plan::Step::kernel);
  ASSERT_NE(decoding, plan.steps.end());
  EXPECT_EQ(decoding->results[0].dtype, DType::BF16);
}

}  // namespace
}  // namespace cotan
