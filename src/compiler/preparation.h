// `Backend::prepare` for any lowered graph, since a backend knows no loops.
#pragma once

#include "compiler/backend.h"

namespace cotan {

/// The backend prepares each segment and each body. In a loop's body the invariants count as frozen, and the work on
/// them alone, such as packing weights, then moves in front of the loop. There it is hoisted like any other if it can
/// be.
Graph prepare(const Graph& lowered, const Backend& backend, const CompileOptions& options);

}  // namespace cotan
