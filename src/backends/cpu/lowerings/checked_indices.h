// For the steps that take a gather's place, and read its table themselves.
#pragma once

#include "ops/op.h"

namespace cotan::cpu {

/// A gather's indices as i32, when each takes a whole entry of axis 0. An ordinary gather checks them, and counts
/// negative ones from the end.
inline Value checked_indices(const Value& indices, int64_t entries, const AttributesPtr& gather) {
  const Value numbers = indices.graph().iota(indices.shape().with(0, entries), 0, DType::I32);
  return emit(OpKind::Gather, {numbers, indices}, gather);
}

}  // namespace cotan::cpu
