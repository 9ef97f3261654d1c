// The rewrites that GPUs share. They come after the last simplification, since most undo a sharing that it would
// bring back: computing a value again costs a GPU less than keeping it in memory from one pass to the next.
#pragma once

#include <map>

#include "ops/attributes.h"

namespace cotan {

/// Whether `expand_composites` takes this kind.
bool is_expanded_late(OpKind kind);

/// Decomposes each norm, activation and loss by itself, so that a backward op starts from the forward op's operands
/// and not from its f32 intermediates. Each reader of a widened 16-bit value also gets a cast of its own.
/// A dialect that has its own GELU for 16-bit results may keep that whole.
Graph expand_composites(const Graph& graph, bool keeps_narrow_gelu = false);

/// Of the `BackendOp` that stands for a channels-last convolution or one of its adjoints. Its weights are
/// [C_out, window..., C_in / groups].
struct ConvolutionAttributes {
  OpKind kind;
  WindowAttributes window;
};
std::string describe(const ConvolutionAttributes& convolution);

/// Convolutions' weights with one axis moved to the end. One copy serves both directions.
class WeightCopies {
 public:
  explicit WeightCopies(int64_t axis) : axis_(axis) {}
  Value of(const Value& weights);

 private:
  int64_t axis_;
  std::map<ValueId, Value> copies_;
};

/// Makes each convolution, which is already channels-last, a matmul or such a `BackendOp`. No call is left with an
/// empty operand, and no scatter with a sum of 16-bit floats.
Graph fit_calls(const Graph& graph);

}  // namespace cotan
