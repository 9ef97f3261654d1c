// The encoder of ONNX's groups. tests/python/test_block_encoders.py has GGUF's blocks.
#include "ops/encoding.h"

#include <cmath>

#include "support/testing.h"

namespace cotan::testing {
namespace {

/// The root of the mean squared error.
double error_of(const Tensor& weights, const GroupCoding& coding, const GroupTypes& types) {
  Graph graph;
  QuantizedMatrix matrix{.attributes = {coding, weights.shape()[1]}};
  for (const Tensor& stored : quantize(weights, coding, types)) matrix.stored.push_back(graph.constant(stored));
  graph.set_outputs({sqrt(mean(pow(decode(matrix, DType::F32) - graph.constant(weights), 2)))});
  return run(Device::Reference, graph)[0].item<double>();
}

TEST(GroupEncoder, EveryCodingComesNearTheBestThatItsBitsCanDo) {
  // On normal weights, the best even steps for all of them leave 0.345 with 2 bits, 0.107 with 4 and 0.0094 with 8.
  const struct {
    GroupCoding coding;
    GroupTypes types;
    double most;
  } cases[] = {
      {{.bits = 4, .zero = 8}, {}, 0.09},
      {{.bits = 4, .is_signed = true, .zero = 0}, {.scales = DType::F16}, 0.09},
      {{.bits = 4, .group = 16}, {}, 0.08},
      {{.bits = 4, .is_signed = true}, {.zeros = DType::I8}, 0.085},
      {{.bits = 4}, {.scales = DType::F16, .zeros = DType::F16}, 0.08},
      {{.bits = 2}, {}, 0.345},
      {{.bits = 8, .group = 512, .zero = 128}, {}, 0.008},
      {{.group = 64, .highest_first = true, .zero = 0, .codebook = Codebook::Nf4}, {}, 0.092},
      {{.group = 64, .highest_first = true, .zero = 0, .codebook = Codebook::Fp4}, {}, 0.122},
  };
  const Tensor weights = Tensor::normal({16, 301}, 1);
  for (const auto& [coding, types, most] : cases)
    EXPECT_LT(error_of(weights, coding, types), most) << describe(QuantizedAttributes{coding, 301});
}

TEST(GroupEncoder, WeightsOfOneSignOrOfAnySizeAreKept) {
  for (const float weight : {0.F, 3.F, -3.F, 1e-15F, 1e15F})
    EXPECT_LE(error_of(Tensor::full({2, 40}, weight), {}, {}), std::abs(weight) * 1e-5) << weight;
}

TEST(GroupEncoder, WhatCannotBeStoredIsRefused) {
  EXPECT_TRUE(fails_with("finite", [] { quantize(Tensor::full({1, 32}, NAN), GroupCoding{}); }));
  EXPECT_TRUE(
      fails_with("too large for f16", [] { quantize(Tensor::full({1, 32}, 1e7), {}, {.scales = DType::F16}); }));
}

}  // namespace
}  // namespace cotan::testing
