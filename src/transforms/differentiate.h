// Differentiation inside one graph, for callers that go on building after it.
#pragma once

#include "cotan/graph.h"

namespace cotan {

/// Appends the backward pass of `output` to its graph, and gives the gradient for each of `wrt`, which may be any
/// float values. Call `raise` first, so that spelled-out composites get their own backward ops.
Values append_gradients(const Value& output, const Value& cotangent, const Values& wrt);

}  // namespace cotan
