// Turning the float ops that a quantized model puts between `Dequantize` and `Quantize` into ops on the codes.
#pragma once

#include "ops/integer.h"
#include "transforms/passes.h"

namespace cotan {

/// Moves each `Dequantize` past the ops that only rearrange or pick values, cancels it against a `Quantize`, and takes
/// it into the products that a backend `claims` on codes. That changes only rounding, but loses derivatives, so it
/// comes when a graph is lowered. It expects a raised graph, whose attention it then leaves whole, and gives a
/// simplified one.
Graph raise_integers(const Graph& graph, const KeepWhole& claims);

/// The scale and the zero point of a whole tensor.
struct KnownCoding {
  double scale, zero;

  bool operator==(const KnownCoding&) const = default;
};
/// That of a `Quantize` to all the values of u8 or i8, or of a `Dequantize` from them, in f32. Nothing for another
/// value, or unless both are constants and the scale is positive and so moderate that no use of it overflows.
std::optional<KnownCoding> known_coding(const Value& value);

/// Whether the value is a ReLU or a clip.
bool is_clamp(const Value& value);

}  // namespace cotan
