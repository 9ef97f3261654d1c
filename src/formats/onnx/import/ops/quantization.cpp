// Importers for quantizing and dequantizing.
#include "formats/onnx/import/ops/quantization.h"

#include "formats/onnx/import/ops/block_quantization.h"
#include "formats/onnx/import/ops/casts.h"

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

Value quantize_input(const Call& op) {
  const Value& x = op[0];
  const Value scale = spread(op, op[1], x.shape()),
              zero_point = op.has_input(2) ? spread(op, op[2], x.shape()) : Value();
  const DType precision = op.dtype("precision", is_float(scale.dtype()) ? scale.dtype() : DType::F32);
  const ElementType type = quantized_type(op);
  op.check(!zero_point || op.element_type(2) == type, "its zero point must be {}, as its result is", type_name(type));
  return quantize(op, cast(x, precision), cast(scale, precision), zero_point, type);
}

Value dequantize_input(const Call& op) {
  if (Value weights = dequantize_stored_blocks(op)) return weights;
  const Value& x = op[0];
  const Value zero_point = op.has_input(2) ? spread(op, op[2], x.shape()) : Value();
  const Value y = dequantize(op, {x, zero_point}, widen(spread(op, op[1], x.shape())));
  return cast(y, op.dtype("output_dtype", op[1].dtype()));
}

constexpr Importer kImporters[] = {
    {"DequantizeLinear", dequantize_input, "x scale zero", "axis block_size output_dtype"},
    {"DequantizeLinear", dequantize_input, "x scale zero", "axis", kMicrosoftDomain},
    {"DynamicQuantizeLinear", [](const Call& op) { return quantize_to_fit(op, op[0]); }},
    {"QuantizeLinear", quantize_input, "x scale zero", "axis block_size output_dtype precision saturate"},
    {"QuantizeLinear", quantize_input, "x scale zero", "axis", kMicrosoftDomain},
};

}  // namespace

Value quantize(const Call& op, const Value& x, const Value& scale, const Value& zero_point, ElementType type) {
  const NumberFormat* narrow = find_narrow_format(type);
  if (narrow && !narrow->is_integer())
    return round_to(*narrow, add_optional(cast(x / scale, DType::F32), zero_point), rounding_of(op, *narrow));
  const std::optional<DType> dtype = value_dtype(type);
  if (!dtype || !is_integer(*dtype) || size_of(*dtype) > 2)
    op.refuse(fmt::format("the type {} is not supported", type_name(type)));
  const QuantizeAttributes range =
      narrow ? QuantizeAttributes{static_cast<int>(narrow->lowest()), static_cast<int>(narrow->highest())}
             : range_of(*dtype);
  const Value zero = zero_point ? zero_point : zeros(op.graph, {{}, *dtype}), steps = widen(x / scale);
  Value codes = quantize_linear(x, scale, zero, range);
  op.set_unrounded(codes, clip(steps + cast(zero, steps.dtype()), range.lowest - 0.5, range.highest + 0.5));
  return codes;
}

Value dequantize(const Call& op, const Codes& x, const Value& scale) {
  if (is_float(x.codes.dtype())) return cast(x.zero ? x.codes - x.zero : x.codes, scale.dtype()) * scale;
  Value y = dequantize_linear(x, scale);
  if (!op.unrounded(x.codes)) return y;
  const Value steps = cast_straight_through(op, x.codes, scale.dtype());
  return straight_through(y, (x.zero ? steps - cast(x.zero, scale.dtype()) : steps) * scale);
}

Values quantize_to_fit(const Call& op, const Value& x) {
  Values results = quantize_dynamically(stop_gradient(x));
  // The range is made to fit, so even the extremes keep their gradients.
  op.set_unrounded(results[0], x / results[1] + cast(results[2], x.dtype()));
  return results;
}

Value per_axis(const Value& value, int64_t axis, int rank) {
  if (value.shape().element_count() == 1) return reshape(value, {});
  return value.rank() == 1 && rank > 1 ? along_axis(value, axis < 0 ? axis + rank : axis, rank) : value;
}

Codes codes_of(const Call& op, size_t input, size_t zero_point, int64_t axis) {
  const Value& x = op[input];
  op.check(is_integer(x.dtype()) && size_of(x.dtype()) == 1, "{} is not 8-bit", x.type());
  return {x, op.has_input(zero_point) ? per_axis(op[zero_point], axis, x.rank()) : Value()};
}

Importers quantization_importers() { return kImporters; }

}  // namespace cotan::onnx
