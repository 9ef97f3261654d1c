// The CUDA backend's own rewrites. Those that it shares with other GPUs are in codegen/rewrites.h.
#pragma once

#include "cotan/graph.h"

namespace cotan::cuda {

/// Brings attention's backward op to the forms that calls.h asks for.
Graph fit_attention(Graph graph);

}  // namespace cotan::cuda
