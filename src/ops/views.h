// Where a view finds its elements.
#pragma once

#include "ops/op.h"

namespace cotan {

/// The element at some coordinates of a view is at `offset` plus those times `strides` in its dense operand.
struct Placement {
  Ints strides;
  int64_t offset = 0;
};

Placement placement_of(const Node& view, const Shape& operand);

}  // namespace cotan
