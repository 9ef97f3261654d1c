// Importers for quantizing and dequantizing.
#include "formats/onnx/import/ops/quantization.h"

#include "formats/onnx/import/ops/block_quantization.h"

namespace cotan::onnx {
namespace {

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
  if (Value weights = dequantize_stored_blocks(op)) return weights;
  const Value& x = op[0];
  const Value scale = widen(spread(op, op[1], x.shape()));
  Value steps = cast_straight_through(op, x, scale.dtype());
  if (op.has_input(2)) steps = steps - cast(spread(op, op[2], x.shape()), scale.dtype());
  return cast(steps * scale, op.dtype("output_dtype", op[1].dtype()));
}

Values dynamic_quantize(const Call& op) {
  const Value x = stop_gradient(op[0]), lowest = minimum(reduce_min(x), 0), span = maximum(reduce_max(x), 0) - lowest;
  const Value scale = where(equal(span, 0), 1, span / 255);
  const Value zero_point = cast(round(-lowest / scale), DType::U8);
  const Value steps = op[0] / scale, y = quantize(op, steps, zero_point, ElementType::Uint8);
  // The range is made to fit, so even the extremes keep their gradients.
  op.set_unrounded(y, steps + cast(zero_point, steps.dtype()));
  return {y, scale, zero_point};
}

constexpr Importer kImporters[] = {
    {"DequantizeLinear", dequantize_linear, "x scale zero", "axis block_size output_dtype"},
    {"DequantizeLinear", dequantize_linear, "x scale zero", "axis", kMicrosoftDomain},
    {"DynamicQuantizeLinear", dynamic_quantize},
    {"QuantizeLinear", quantize_linear, "x scale zero", "axis block_size output_dtype precision saturate"},
    {"QuantizeLinear", quantize_linear, "x scale zero", "axis", kMicrosoftDomain},
};

}  // namespace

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
  op.set_unrounded(quantized, in_range(widen(steps), 0.5));
  return quantized;
}

Value per_axis(const Value& value, int64_t axis, int rank) {
  if (value.shape().element_count() == 1) return reshape(value, {});
  return value.rank() == 1 && rank > 1 ? along_axis(value, axis < 0 ? axis + rank : axis, rank) : value;
}

Value centred(const Call& op, size_t input, size_t zero_point, int64_t axis) {
  op.check(is_integer(op[input].dtype()) && size_of(op[input].dtype()) == 1, "{} is not 8-bit", op[input].type());
  Value x = cast_straight_through(op, op[input], DType::F32);
  return op.has_input(zero_point) ? x - per_axis(cast(op[zero_point], DType::F32), axis, x.rank()) : x;
}

Importers quantization_importers() { return kImporters; }

}  // namespace cotan::onnx
