// The CUDA backend's own rewrites. Those that it shares with other GPUs are in codegen/rewrites.h.
#pragma once

#include "backends/cuda/card.h"
#include "cotan/graph.h"

namespace cotan::cuda {

/// All that `Backend::prepare` does for such a card.
Graph prepare_for(const CardFacts& card, Graph graph, bool may_assume = false);

/// Brings attention's backward op to the forms that calls.h asks for.
Graph fit_attention(Graph graph);

/// Makes channels-last convolutions the `BackendOp`s of calls/depthwise.h, where those take them.
Graph fit_depthwise(const Graph& graph);

}  // namespace cotan::cuda
