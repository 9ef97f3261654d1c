// Importers for the matmuls and convolutions of 8-bit integers.
#include "formats/onnx/import/ops/quantization.h"
#include "formats/onnx/import/ops/windows.h"

namespace cotan::onnx {
namespace {

/// The codes less their zero point, as whole numbers in f32.
Value centred(const Call& op, const Codes& x) { return dequantize(op, x, op.graph.full({}, 1)); }

Value with_twin(const Call& op, const Value& sums, const Value& twin) {
  op.set_unrounded(sums, twin);
  return sums;
}

Value matmul_sums(const Call& op, const Codes& a, const Codes& b) {
  const Value sums = integer_matmul(a, b);
  return with_twin(op, sums, matmul(centred(op, a), centred(op, b)));
}

Value conv_sums(const Call& op, const Codes& x, const Codes& w) {
  const ConvOptions options = conv_options(op, x.codes, w.codes);
  const Value twin = conv(centred(op, x), centred(op, w), options);
  return with_twin(op, integer_conv(x, w, attributes<WindowAttributes>(twin.node())), twin);
}

Value with_bias(const Call& op, const Value& sums, const Value& bias) {
  return with_twin(op, sums + bias, op.unrounded(sums) + cast(bias, DType::F32));
}

Value as_floats(const Call& op, const Value& sums) { return cast_straight_through(op, sums, DType::F32); }

/// The standard multiplies the sums by a single factor before it rounds them.
Value requantize(const Call& op, const Value& sums, const Value& factor, const Value& zero_point, ElementType type) {
  return quantize(op, as_floats(op, sums) * factor, op.graph.full({}, 1), zero_point, type);
}

/// For the QLinear ops, whose inputs are three triples of a tensor, its scale and its zero point, less the result.
Value linear_result(const Call& op, const Value& sums, int64_t first_axis, int64_t second_axis) {
  const auto scale = [&](size_t input, int64_t axis) {
    return per_axis(cast(op[input], DType::F32), axis, sums.rank());
  };
  return requantize(op, sums, scale(1, first_axis) * scale(4, second_axis) / scale(6, first_axis),
                    per_axis(op[7], first_axis, sums.rank()), op.element_type(7));
}

/// For 8-bit floats, on either side.
Value quantized_float_matmul(const Call& op) {
  const auto spread = [&](size_t input, int64_t axis, const Value& x) { return per_axis(op[input], axis, x.rank()); };
  const auto floats = [&](size_t input, int64_t axis) {
    const Value& codes = op[input];
    return dequantize(op, {codes, spread(input + 2, axis, codes)}, cast(spread(input + 1, axis, codes), DType::F32));
  };
  const Value product = matmul(floats(0, -2), floats(3, -1));
  return quantize(op, product, cast(spread(6, -2, product), DType::F32), spread(7, -2, product), op.element_type(7));
}

Value quantized_matmul(const Call& op) {
  if (is_float(op[0].dtype()) || is_float(op[3].dtype())) return quantized_float_matmul(op);
  return linear_result(op, matmul_sums(op, codes_of(op, 0, 2, -2), codes_of(op, 3, 5, -1)), -2, -1);
}

Value quantized_conv(const Call& op) {
  Value sums = conv_sums(op, codes_of(op, 0, 2, 1), codes_of(op, 3, 5, 0));
  if (op.has_input(8)) sums = with_bias(op, sums, along_axis(op.of_rank(8, 1), 1, sums.rank()));
  return linear_result(op, sums, 1, 1);
}

/// Gives floats if it has no scale for its result.
Value quantized_gemm(const Call& op) {
  const auto oriented = [&](size_t input, const char* swaps, int64_t axis) {
    Codes matrix = codes_of(op, input, input + 2, axis);
    if (!op.flag(swaps)) return matrix;
    const Value twin = op.unrounded(matrix.codes);
    matrix.codes = transpose(matrix.codes);
    if (twin) op.set_unrounded(matrix.codes, transpose(twin));
    return matrix;
  };
  Value sums = matmul_sums(op, oriented(0, "transA", 0), oriented(3, "transB", 1));
  if (op.has_input(6)) sums = with_bias(op, sums, op[6]);
  const Value factor = op[1] * op[4] * op.real("alpha", 1);
  if (!op.has_input(7)) return as_floats(op, sums) * factor;
  return requantize(op, sums, factor / op[7], op[8], op.element_type(8));
}

Value matmul_to_float(const Call& op) {
  const Value scale = per_axis(op[2], -1, 1) * per_axis(op[3], -1, 1);
  return add_optional(scaled_product(op, codes_of(op, 0, 4, -2), codes_of(op, 1, 5, -1), scale), op.optional(6));
}

Value dynamic_matmul(const Call& op) {
  return add_optional(dynamic_product(op, op[0], codes_of(op, 1, 3, -1), per_axis(op[2], -1, 1)), op.optional(4));
}

constexpr Importer kImporters[] = {
    {"ConvInteger", [](const Call& op) { return conv_sums(op, codes_of(op, 0, 2, 1), codes_of(op, 1, 3, 0)); },
     "x w x_zero w_zero", kConvAttributes},
    {"DynamicQuantizeMatMul", dynamic_matmul, "a b b_scale b_zero bias", "", kMicrosoftDomain},
    {"MatMulInteger", [](const Call& op) { return matmul_sums(op, codes_of(op, 0, 2, -2), codes_of(op, 1, 3, -1)); },
     "a b a_zero b_zero"},
    {"MatMulIntegerToFloat", matmul_to_float, "a b a_scale b_scale a_zero b_zero bias", "", kMicrosoftDomain},
    {"QGemm", quantized_gemm, "a a_scale a_zero b b_scale b_zero bias y_scale y_zero", "alpha transA transB",
     kMicrosoftDomain},
    {"QLinearConv", quantized_conv, "x x_scale x_zero w w_scale w_zero y_scale y_zero bias", kConvAttributes},
    {"QLinearMatMul", quantized_matmul, "a a_scale a_zero b b_scale b_zero y_scale y_zero"},
};

}  // namespace

Value scaled_product(const Call& op, const Codes& a, const Codes& b, const Value& scale) {
  return cast(as_floats(op, matmul_sums(op, a, b)) * cast(scale, DType::F32), scale.dtype());
}

Value dynamic_product(const Call& op, const Value& x, const Codes& w, const Value& w_scale) {
  const Values quantized = quantize_to_fit(op, x);
  return scaled_product(op, {quantized[0], quantized[2]}, w, quantized[1] * w_scale);
}

Importers integer_product_importers() { return kImporters; }

}  // namespace cotan::onnx
