// Importers for quantizing, dequantizing, and the matmuls and convolutions of 8-bit integers.
#include "formats/onnx/import/ops/windows.h"

namespace cotan::onnx {
namespace {

/// Products of two 8-bit differences reach 255^2, so f32 holds the sum of this many exactly. Sums of that length run on
/// the float kernels, and are then added as integers.
constexpr int64_t kExactDepth = 256;

/// Makes a scale or zero point broadcast to `x`: it has one value, one for each index of an axis, or one for each
/// block.
Value spread(const Call& op, const Value& value, const Shape& shape) {
  if (value.shape().element_count() == 1) return reshape(value, {});
  const int64_t axis = op.axis(shape.rank(), 1), block = op.integer("block_size", 0);
  if (block == 0) return along_axis(value, axis, shape.rank());
  op.check(block > 0 && value.shape() == shape.with(axis, (shape[axis] - 1) / block + 1),
           "{} does not have a value for each block of {} in {}", value.shape(), block, shape);
  return gather(value, op.graph.iota({shape[axis]}) / block, axis);
}

/// Rounds `steps` to the nearest value of the type. Gradients pass straight through, where it does not saturate.
Value quantize(const Call& op, const Value& steps, const Value& zero_point, ElementType type) {
  const bool is_four_bit = type == ElementType::Int4 || type == ElementType::Uint4;
  const std::optional<DType> dtype = is_four_bit ? (type == ElementType::Int4 ? DType::I8 : DType::U8) : to_dtype(type);
  if (!dtype || !is_integer(*dtype) || size_of(*dtype) > 2)
    op.refuse(fmt::format("the type {} is not supported", type_name(type)));
  const int levels = 1 << (is_four_bit ? 4 : 8 * size_of(*dtype)), lowest = is_signed_integer(*dtype) ? -levels / 2 : 0;
  const auto in_range = [&](const Value& x, double margin) {
    return clip(zero_point ? x + cast(zero_point, x.dtype()) : x, lowest - margin, lowest + levels - 1 + margin);
  };
  Value quantized = cast(in_range(round(widen(steps)), 0), *dtype);
  op.unrounded(quantized) = in_range(widen(steps), 0.5);
  return quantized;
}

Value quantize_linear(const Call& op) {
  const Value& x = op[0];
  const Value scale = spread(op, op[1], x.shape()),
              zero_point = op.has_input(2) ? spread(op, op[2], x.shape()) : Value();
  const DType precision = op.dtype("precision", is_float(scale.dtype()) ? scale.dtype() : DType::F32);
  auto type = op.has_input(2) ? op.element_type(2) : static_cast<ElementType>(op.integer("output_dtype", 0));
  if (type == ElementType::Undefined) type = ElementType::Uint8;
  return quantize(op, cast(x, precision) / cast(scale, precision), zero_point, type);
}

Value dequantize_linear(const Call& op) {
  const Value& x = op[0];
  const Value scale = widen(spread(op, op[1], x.shape()));
  Value steps = cast(x, scale.dtype());
  if (const Value& source = op.unrounded(x)) steps = steps + cast(source - stop_gradient(source), scale.dtype());
  if (op.has_input(2)) steps = steps - cast(spread(op, op[2], x.shape()), scale.dtype());
  return cast(steps * scale, op.dtype("output_dtype", op[1].dtype()));
}

Values dynamic_quantize(const Call& op) {
  const Value x = stop_gradient(op[0]), lowest = minimum(reduce_min(x), 0), span = maximum(reduce_max(x), 0) - lowest;
  const Value scale = where(equal(span, 0), 1, span / 255);
  const Value zero_point = cast(round(-lowest / scale), DType::U8);
  return {quantize(op, op[0] / scale, zero_point, ElementType::Uint8), scale, zero_point};
}

/// A vector applies along `axis`, and anything else broadcasts as it is.
Value per_axis(const Value& value, int64_t axis, int rank) {
  if (value.shape().element_count() == 1) return reshape(value, {});
  return value.rank() == 1 && rank > 1 ? along_axis(value, axis < 0 ? axis + rank : axis, rank) : value;
}

Value centred(const Call& op, size_t input, size_t zero_point, int64_t axis) {
  op.check(is_integer(op[input].dtype()) && size_of(op[input].dtype()) == 1, "{} is not 8-bit", op[input].type());
  Value x = cast(op[input], DType::F32);
  return op.has_input(zero_point) ? x - per_axis(cast(op[zero_point], DType::F32), axis, x.rank()) : x;
}

Value exact_matmul(const Call& op, const Value& a, const Value& b) {
  const int64_t inner = b.rank() == 1 ? 0 : -2, depth = a.shape()[-1];
  op.check(b.shape()[inner] == depth, "inner sizes differ: {} x {}", a.shape(), b.shape());
  Value total;
  for (int64_t first = 0; first < depth || !total; first += kExactDepth) {
    const Range part{first, first + kExactDepth};
    total = add_optional(total, cast(matmul(slice(a, -1, part), slice(b, inner, part)), DType::I32));
  }
  return total;
}

Value exact_conv(const Call& op, const Value& x, const Value& w) {
  const ConvOptions options = conv_options(op, x, w);
  const int64_t channels = w.shape()[1], step = kExactDepth / Shape(spatial_sizes(op, w.shape())).element_count();
  if (channels <= step) return cast(conv(x, w, options), DType::I32);
  if (step == 0 || options.groups != 1 || x.shape()[1] != channels) {
    return cast(conv(cast(x, DType::F64), cast(w, DType::F64), options), DType::I32);
  }
  Value total;
  for (int64_t first = 0; first < channels; first += step) {
    const Range part{first, first + step};
    total = add_optional(total, cast(conv(slice(x, 1, part), slice(w, 1, part), options), DType::I32));
  }
  return total;
}

/// For the QLinear ops, whose inputs are three triples of a tensor, its scale and its zero point, less the result.
Value requantize(const Call& op, const Value& sums, int64_t first_axis, int64_t second_axis) {
  const auto scale = [&](size_t input, int64_t axis) {
    return per_axis(cast(op[input], DType::F32), axis, sums.rank());
  };
  const Value factor = scale(1, first_axis) * scale(4, second_axis) / scale(6, first_axis);
  return quantize(op, cast(sums, DType::F32) * factor, per_axis(op[7], first_axis, sums.rank()), op.element_type(7));
}

Value quantized_conv(const Call& op) {
  const Value sums = exact_conv(op, centred(op, 0, 2, 1), centred(op, 3, 5, 0));
  return requantize(op, op.has_input(8) ? sums + along_axis(op.of_rank(8, 1), 1, sums.rank()) : sums, 1, 1);
}

/// The numbers of `bits` bits in the bytes of the last axis, lowest first.
Value unpack(const Value& bytes, int64_t bits) {
  const Value shifts = bytes.graph().iota({8 / bits}, 0, DType::U8) * bits;
  return flatten((unsqueeze(bytes, {-1}) >> shifts) & ((1 << bits) - 1), bytes.rank() - 1);
}

/// Each column of the weights is stored in blocks of narrow integers, with a scale and a zero point for each block.
Value matmul_with_packed_weights(const Call& op) {
  const int64_t bits = op.integer("bits", 4);
  if (op.has_input(4) || (bits != 2 && bits != 4 && bits != 8))
    op.refuse("only consecutive blocks of 2, 4 or 8 bits are supported");
  const int64_t columns = op.integer("N");
  const Value scales = reshape(op[2], {columns, -1, 1});
  const int64_t blocks = scales.shape()[1];
  const Value steps = cast(unpack(reshape(op[1], {columns, blocks, -1}), bits), scales.dtype());
  Value zero_points = op.has_input(3) ? reshape(op[3], {columns, -1}) : op.graph.full({1, 1}, 1 << (bits - 1));
  if (zero_points.dtype() == DType::U8) zero_points = slice(unpack(zero_points, bits), 1, {0, blocks});
  const Value weights = flatten((steps - unsqueeze(cast(zero_points, scales.dtype()), {2})) * scales, 1);
  return add_optional(matmul(op[0], transpose(slice(weights, 1, {0, op.integer("K")}))), op.optional(5));
}

constexpr Importer kImporters[] = {
    {"ConvInteger", [](const Call& op) { return exact_conv(op, centred(op, 0, 2, 1), centred(op, 1, 3, 0)); },
     "x w x_zero w_zero", "auto_pad dilations group kernel_shape pads strides"},
    {"DequantizeLinear", dequantize_linear, "x scale zero", "axis block_size output_dtype"},
    {"DequantizeLinear", dequantize_linear, "x scale zero", "axis", kMicrosoftDomain},
    {"DynamicQuantizeLinear", dynamic_quantize},
    {"MatMulInteger", [](const Call& op) { return exact_matmul(op, centred(op, 0, 2, -2), centred(op, 1, 3, -1)); },
     "a b a_zero b_zero"},
    {"MatMulNBits", matmul_with_packed_weights, "x w scales zeros groups bias",
     "K N accuracy_level bits block_size weight_prepacked=0", kMicrosoftDomain},
    {"QLinearConv", quantized_conv, "x x_scale x_zero w w_scale w_zero y_scale y_zero bias",
     "auto_pad dilations group kernel_shape pads strides"},
    {"QLinearMatMul",
     [](const Call& op) {
       return requantize(op, exact_matmul(op, centred(op, 0, 2, -2), centred(op, 3, 5, -1)), -2, -1);
     },
     "a a_scale a_zero b b_scale b_zero y_scale y_zero"},
    {"QuantizeLinear", quantize_linear, "x scale zero", "axis block_size output_dtype precision saturate"},
    {"QuantizeLinear", quantize_linear, "x scale zero", "axis", kMicrosoftDomain},
};

}  // namespace

Importers quantization_importers() { return kImporters; }

}  // namespace cotan::onnx
