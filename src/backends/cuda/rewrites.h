// The CUDA backend's own rewrites. They come after the last simplification, since most undo a sharing that it would
// bring back: computing a value again costs a GPU less than keeping it in memory from one pass to the next.
#pragma once

#include "cotan/graph.h"

namespace cotan::cuda {

/// Whether `expand_composites` takes this kind.
bool is_expanded_late(OpKind kind);

/// Decomposes each norm, activation and loss by itself, so that a backward op starts from the forward op's operands
/// and not from its f32 intermediates. Each reader of a widened 16-bit value also gets a cast of its own.
Graph expand_composites(const Graph& graph);

/// Brings the nodes that become calls to the forms that calls.h asks for. Windows are already channels-last.
Graph fit_calls(const Graph& graph);

}  // namespace cotan::cuda
