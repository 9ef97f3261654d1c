// What the GPUs share for weights that stay on the device as they are stored.
#pragma once

#include "compiler/view.h"
#include "ops/op.h"

namespace cotan {

/// `DecodeWeights` and the two products. A gather is left to its decomposition, which decodes only its rows.
bool reads_spans(OpKind kind);
/// Whether a `SpanReader` can read the matrix of such a node.
bool can_read_spans(const Graph& graph, const Node& node);
bool can_read_spans(const Types& stored);
/// Whether such a node's kernel can read an operand through this view.
bool is_aligned_part(const View& view);

/// The types of such a node's stored operands, given those of all.
Types stored_types(const Node& node, Types operands);

struct QuantizedLimits {
  int64_t most_fused_rows, most_fused_half_rows;  ///< Of x in f32, and in 16 bits.
  int64_t most_decoded_bytes;                     ///< A matrix that would take more is decoded a part at a time.
};

/// Leaves a `QuantizedMatMul` only where x has few rows, of 32 bits or fewer, and the groups are multiples of four.
/// Other products become `DecodeWeights` and `MatMul`.
Graph fit_quantized(const Graph& graph, const QuantizedLimits& limits);

bool is_integer_product(OpKind kind);
/// Whether f32 holds every sum of such a product exactly.
bool is_exact_in_f32(const Application& product);
/// Makes each `IntegerMatMul` and `IntegerConv` the plain op, on codes less their zeros: in f32 if that is exact, and
/// otherwise in i32.
Graph widen_integer_products(const Graph& graph);

/// Keeps hoisting from storing a wider copy of frozen weights of 8 bits or fewer. Each node that reads one computes it
/// anew, just before it runs. No simplification may follow.
Graph widen_weights_late(Graph graph);

}  // namespace cotan
