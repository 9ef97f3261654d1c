// Running products of one x with several frozen, block-quantized matrices as one step. Then x is rounded once and the
// threads meet once, which with a single row is much of what is not spent on reading weights.
//
// Each matrix is still packed by itself, so programs that merge and programs that do not, such as a training step,
// share it.
#pragma once

#include "cotan/nn.h"
#include "ops/quantized.h"

namespace cotan::cpu {

/// Merges a layer's queries, keys and values, and the two halves of a gated feed-forward layer with their gate.
Graph merge_sibling_products(Graph graph, int threads);

/// Whether the node is a `QuantizedMatMul` that will round x.
bool is_rounded_product(const Graph& graph, const Node& node);

/// The step for such products, whose matrices differ only in their rows. `gate` is as in `Siblings`.
Values emit_rounded_products(const Value& x, std::span<const QuantizedMatrix> matrices, std::optional<Activation> gate,
                             int threads);

}  // namespace cotan::cpu
