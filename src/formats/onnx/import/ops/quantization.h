// What the importers of quantized ops share.
#pragma once

#include "formats/onnx/import/straight_through.h"

namespace cotan::onnx {

/// Rounds `steps` to the nearest value of the type. Gradients pass straight through, where it does not saturate.
/// The zero point may be null.
Value quantize(const Call& op, const Value& steps, const Value& zero_point, ElementType type);

/// Makes a scale or a zero point broadcast: a vector applies along `axis`, and anything else as it is.
Value per_axis(const Value& value, int64_t axis, int rank);

/// An 8-bit input less its zero point, if it has one, as whole numbers in f32.
Value centred(const Call& op, size_t input, size_t zero_point, int64_t axis);

}  // namespace cotan::onnx
