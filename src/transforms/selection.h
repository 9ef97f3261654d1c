// The positions that a mask selects, in a shape that does not depend on how many there are.
#pragma once

#include "transforms/known_values.h"

namespace cotan {

/// Each row-major position of `x` once, as i64: those of its nonzero elements in order, and then the others.
Padded nonzero_positions(const Value& x);

/// For row-major positions in `shape`, their coordinates along a new last axis.
Value coordinates_of(const Value& positions, const Shape& shape);

}  // namespace cotan
