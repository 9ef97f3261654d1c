// 8-bit layers on the CPU. A layer is an integer product and as many of the nodes after it as its kernel can do:
//
//   product -> [+ integer bias] -> cast -> [* scale]                                     gives floats, or
//           ... -> [+ bias] -> [clamp] -> quantize                                       gives codes, or
//           ... -> [+ bias] -> quantize -> dequantize -> [+ residual] -> [clamp] -> quantize
#pragma once

#include <map>

#include "backends/cpu/kernels/integer_epilogue.h"
#include "backends/cpu/lowering.h"
#include "ops/rewrite.h"

namespace cotan::cpu {

struct IntegerLayer {
  Value product, end;
  /// Each repeats a vector along the last axis, or is null.
  Value integer_bias, scale, bias;
  Value residual;            ///< Codes of the result's shape, or null.
  IntegerEpilogue epilogue;  ///< Only the fields that are known when compiling.
};

/// By the node that each ends in. Convolutions must be channels-last.
std::map<uint32_t, IntegerLayer> find_integer_layers(const Graph& graph);

/// The coding of a `Quantize` or `Dequantize`, if it is one that the kernels take.
std::optional<ByteCoding> byte_coding(const Value& value);

/// Whether the backend claims a node in order to give it to `lower_integer_ops`.
bool is_integer_op(OpKind kind);
bool takes_integer_op(const Graph& graph, const Node& node);

/// Replaces the layers by steps, and spells out the quantizing that is left, for the interpreter to fuse.
Graph lower_integer_ops(Graph graph);

}  // namespace cotan::cpu
