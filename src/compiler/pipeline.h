// The way from a user's graph to one that a backend can take. Compiling and the support queries share it.
#pragma once

#include "compiler/backend.h"

namespace cotan {

/// Applies the policy, simplifies, raises, and decomposes what the backend does not claim.
Graph lower(const Graph& graph, const Backend& backend, PrecisionPolicy policy);

/// The first node of a lowered graph that the backend cannot run.
std::optional<UnsupportedOp> first_refusal(const Graph& lowered, const Backend& backend);

}  // namespace cotan
