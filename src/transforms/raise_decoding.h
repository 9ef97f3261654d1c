// Raising the float ops that read decoded weights, so that they read the codes instead.
#pragma once

#include "transforms/raise_matchers.h"

namespace cotan {

/// A raiser for a `MatMul` or a `Gather`.
Value raise_decoding(const Value& root, const Uses& uses);

}  // namespace cotan
