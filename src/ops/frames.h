// Cutting a signal into frames that may overlap.
#pragma once

#include "cotan/graph.h"

namespace cotan {

/// Replaces `axis` by two: the whole frames that start every `step` places, and the `length` places of each. The axis
/// must hold at least one.
Value frames_of(const Value& x, int64_t axis, int64_t length, int64_t step);

}  // namespace cotan
