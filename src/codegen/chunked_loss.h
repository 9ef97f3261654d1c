// An output layer with its cross-entropy, as products and fused kernels on some rows at a time.
#pragma once

#include "ops/op.h"

namespace cotan {

bool is_linear_cross_entropy(OpKind kind);
/// Whether `chunk_losses` takes such a node.
bool can_chunk(const Graph& graph, const Node& node);

/// A device's own way from one chunk of a backward op to the product's cotangent and the losses. It may give nothing.
using ChunkKernel = Values (*)(const Application& op, const Value& labels, const Value& product, const Value& dy);

/// Expands `LinearCrossEntropy` and its backward op so that the logits of one chunk, of at most about so many bytes,
/// are all that is held. Products with quantized weights may be left for `fit_quantized`. No simplification may follow.
Graph chunk_losses(Graph graph, int64_t most_bytes, ChunkKernel kernel = nullptr);

}  // namespace cotan
