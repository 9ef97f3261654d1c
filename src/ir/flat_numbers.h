// Flat numbers take the declared type and shape. With several axes, as a nested list in Python has, only the type.
#pragma once

#include "ir/graph_state.h"

namespace cotan {

inline bool has_shape(const TensorArg& given) { return !given.is_flat || given.tensor.shape().rank() > 1; }
inline bool has_shape(const Argument& given) { return !given.is_flat || given.type.shape.rank() > 1; }

}  // namespace cotan
