// The ops that give a value another type, and which of a node's results have a narrow one.
#pragma once

#include "formats/onnx/import/call.h"
#include "formats/onnx/import/narrow_values.h"

namespace cotan::onnx {

/// From the attributes of a cast, or of `QuantizeLinear`.
Rounding rounding_of(const Call& op, const NumberFormat& format);
/// The type of the codes that `QuantizeLinear` gives.
ElementType quantized_type(const Call& op);

/// The type that the standard gives an output of a node that has been built. It is right wherever that is narrow.
ElementType output_type(const Call& op, size_t output);

}  // namespace cotan::onnx
