// What the importers of quantized ops share. Each builds the integer op, and beside it the float twin that has its
// derivative.
#pragma once

#include "formats/onnx/import/straight_through.h"
#include "ops/integer.h"

namespace cotan::onnx {

/// Gradients pass straight through, where it does not saturate. The zero point may be null.
Value quantize(const Call& op, const Value& x, const Value& scale, const Value& zero_point, ElementType type);
Value dequantize(const Call& op, const Codes& x, const Value& scale);

/// Gives the codes, their scale and their zero point.
Values quantize_to_fit(const Call& op, const Value& x);

/// Makes a scale or a zero point broadcast: a vector applies along `axis`, and anything else as it is.
Value per_axis(const Value& value, int64_t axis, int rank);

/// An 8-bit input with its zero point, if it has one.
Codes codes_of(const Call& op, size_t input, size_t zero_point, int64_t axis);

/// The floats that the product of two quantized matrices stands for. `scale` is the product of their scales.
Value scaled_product(const Call& op, const Codes& a, const Codes& b, const Value& scale);
/// The same for floats, which it quantizes to fit.
Value dynamic_product(const Call& op, const Value& x, const Codes& w, const Value& w_scale);

}  // namespace cotan::onnx
