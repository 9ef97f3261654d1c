// Rows for weights in blocks, for the output layers that take them, and for integer codes.
#include <cmath>

#include "conformance/rows.h"
#include "ops/building.h"
#include "ops/integer.h"
#include "ops/linear_cross_entropy.h"
#include "ops/quantized.h"

namespace cotan::conformance {
namespace {

Data bytes(const Shape& shape) { return integers(shape, 0, 256, DType::U8); }
Data blocks(int64_t rows, int64_t depth, BlockFormat format) {
  const BlockLayout& layout = layout_of(format);
  return {{rows, depth / layout.weights * layout.bytes}, DType::U8, 0, 256, format};
}

Cases output_layers() {
  // x, the labels, any bias and the weights. The second result is the best class, which rounding could change.
  const auto losses = [](const LinearCrossEntropyAttributes& settings) {
    return [=](X v) {
      Values operands = v;
      operands[1] = where(v[1] < 9, -100, v[1]);
      return cast(emit_all(OpKind::LinearCrossEntropy, operands, make_attributes(settings))[0], v[0].dtype());
    };
  };
  const Data x = between({11, 32}, -0.5, 0.5), labels = integers({11}, 0, 37), w = normal({37, 32}),
             bias = normal({37});
  const auto stored_in = [](const Coding& coding) { return QuantizedAttributes{coding, 32, 32}; };
  return {
      {"linear_cross_entropy", {x, labels, w}, losses({.ignore_index = -100})},
      {"linear_cross_entropy_capped",
       {x, labels, bias, w},
       losses({.ignore_index = -100, .smoothing = 0.125, .scale = 0.75, .cap = 3, .has_bias = true})},
      {"linear_cross_entropy_q4_0",
       {x, labels, blocks(37, 32, BlockFormat::Q4_0)},
       losses({.ignore_index = -100, .quantized = stored_in(BlockFormat::Q4_0)})},
      {"linear_cross_entropy_4_bits",
       {x, labels, bias, bytes({37, 16}), between({37, 1}, -0.1, 0.1)},
       losses({.ignore_index = -100, .has_bias = true, .quantized = stored_in(GroupCoding{.zero = 8})})},
  };
}

Cases quantized_weights() {
  using enum BlockFormat;
  // The stored operands come last. No product rounds x, unless that changes nothing.
  const auto matrix = [](X v, const Coding& coding, int64_t depth, int activation_bits = 32) {
    return QuantizedMatrix{{v.begin() + 1, v.end()}, {coding, depth, activation_bits}};
  };
  const auto product = [=](const Coding& coding) {
    return [=](X v) { return quantized_matmul(v[0], matrix(v, coding, v[0].shape()[-1])); };
  };
  const auto product_of_signs = [=](const Coding& coding, int activation_bits) {
    return
        [=](X v) { return quantized_matmul(sign(round(v[0])), matrix(v, coding, v[0].shape()[-1], activation_bits)); };
  };
  const auto scales = [](const Shape& shape) { return between(shape, -0.1, 0.1); };
  std::vector<Data> every_format{normal({3, 256})};
  for (const BlockLayout& layout : block_layouts()) every_format.push_back(blocks(3, 256, layout.format));
  return {
      {"dequantize", every_format,
       [](X v) {
         Values parts;
         for (const BlockLayout& layout : block_layouts())
           parts.push_back(dequantize(v[parts.size() + 1], layout.format, v[0].dtype()));
         return stack(parts) * v[0];
       }},
      {"quantized_matmul_q4_0", {normal({96}), blocks(37, 96, Q4_0)}, product(Q4_0)},
      {"quantized_matmul_q6_k", {normal({3, 7, 512}), blocks(19, 512, Q6_K)}, product(Q6_K)},
      {"quantized_matmul_q4_k_rounded", {normal({2, 512}), blocks(19, 512, Q4_K)}, product_of_signs(Q4_K, 8), true},
      {"quantized_matmul_q8_0_rounded", {normal({21, 96}), blocks(37, 96, Q8_0)}, product_of_signs(Q8_0, 8), true},
      {"quantized_matmul_4_bits", {normal({3, 96}), bytes({19, 48}), scales({19, 3})}, product(GroupCoding{.zero = 8})},
      {"quantized_matmul_4_bits_rounded",
       {normal({3, 150}), bytes({19, 96}), scales({19, 3}), integers({19, 3}, 0, 16, DType::U8)},
       product_of_signs(GroupCoding{.group = 64}, 16),
       true},
      {"quantized_matmul_8_bits",
       {normal({21, 37}), bytes({19, 48}), between({19, 3}, -0.01, 0.01), bytes({19, 3})},
       product(GroupCoding{.bits = 8, .group = 16})},
      {"quantized_matmul_2_bits",
       {normal({3, 70}), bytes({19, 24}), scales({19, 3}), between({19, 3}, 0, 3)},
       product(GroupCoding{.bits = 2})},
      {"quantized_matmul_nf4",
       {normal({3, 128}), bytes({19, 64}), positive({19, 2})},
       product(GroupCoding{.group = 64, .highest_first = true, .zero = 0, .codebook = Codebook::Nf4})},
      {"quantized_gather_q5_0",
       {integers({2, 5}, -19, 19), blocks(19, 96, Q5_0), normal({96})},
       [](X v) { return quantized_gather(v[1], v[0], Q5_0, v[2].dtype()) * v[2]; }},
      {"quantized_gather_signed",
       {integers({7}, 0, 19, DType::I32), bytes({19, 24}), scales({19, 3}), integers({19, 3}, -8, 8, DType::I8)},
       [=](X v) {
         return quantized_gather(matrix(v, GroupCoding{.group = 16, .is_signed = true}, 37), v[0], v[2].dtype());
       }},
  };
}

/// Scales are powers of two, so that every float type rounds to the same codes.
Cases integer_codes() {
  const auto u8 = [](const Shape& shape) { return integers(shape, 0, 256, DType::U8); };
  const auto i8 = [](const Shape& shape) { return integers(shape, -128, 128, DType::I8); };
  const auto product = [](X v) { return integer_matmul({v[0], v[2]}, {v[1], v[3]}); };
  const auto convolution = [](const WindowAttributes& window) {
    return [=](X v) { return integer_conv({v[0], v[2]}, {v[1], v[3]}, window); };
  };
  return {
      {"quantize",
       {between({3, 37}, -5, 5), i8({3, 1})},
       [](X v) { return quantize_linear(v[0], v[0].graph().full({}, 1.0 / 32, v[0].dtype()), v[1], {-100, 127}); }},
      {"dequantize_codes",
       {u8({3, 37}), between({37}, 0.01, 0.02), u8({3, 1})},
       [](X v) { return dequantize_linear({v[0], v[2]}, v[1]); }},
      {"dynamic_quantize",
       {between({3, 37}, -4, 8)},
       [](X v) {
         const Values results = quantize_dynamically(clip(v[0], -2, 191.0 / 32));
         return joined({results[0], results[1] * 64, results[2]});
       }},
      {"integer_matmul", {u8({2, 5, 301}), i8({301, 19}), u8({}), i8({19})}, product},
      {"integer_matmul_batched", {i8({3, 5, 37}), u8({3, 37, 7}), i8({}), u8({})}, product},
      {"integer_matmul_row_zeros", {u8({2, 5, 9}), u8({9, 7}), u8({5, 1}), u8({})}, product},
      {"integer_conv",
       {u8({2, 6, 9, 11}), i8({10, 3, 3, 2}), u8({}), i8({10, 1, 1, 1})},
       convolution({{3, 2}, {2, 1}, {1, 2}, {1, 0}, {2, 1}, 2})},
      {"integer_conv_depthwise",
       {i8({1, 19, 7, 9}), u8({19, 1, 3, 3}), i8({}), u8({})},
       convolution({{3, 3}, {1, 1}, {1, 1}, {1, 1}, {1, 1}, 19})},
      {"straight_through",
       {normal({3, 37})},
       [](X v) { return straight_through(stop_gradient(sin(v[0])), sin(v[0])); }},
  };
}

}  // namespace

Cases quantized_rows() { return chained({integer_codes(), quantized_weights(), output_layers()}); }

}  // namespace cotan::conformance
