// Batching inside another rewrite, for callers that treat some nodes in a way of their own.
#pragma once

#include "ops/rewrite.h"

namespace cotan {

/// What `vmap` does to each node of `source`, which must outlive the rule. An operand is mapped exactly when it has one
/// axis more than it had: the first, of `size`. Gives nothing for a node that has no mapped operand.
RewriteRule batching_rule(const Graph& source, int64_t size);

}  // namespace cotan
