// Gradients through quantized values. An integer has no derivative, so each one that stands for a float is paired with
// the float that it was rounded from (`Call::unrounded`), and takes that one's derivative when it becomes a float
// again.
#pragma once

#include "formats/onnx/import/call.h"

namespace cotan::onnx {

/// `cast`, which passes gradients straight through if `x` is a quantized value.
Value cast_straight_through(const Call& op, const Value& x, DType dtype);

/// If the node rearranges, pools or adds quantized values, does the same to their floats, and pairs the results.
void carry_unrounded(const Call& op, const Items& results);

}  // namespace cotan::onnx
