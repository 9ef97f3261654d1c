// What backends need to know about reductions.
#pragma once

#include "cotan/dtype.h"
#include "cotan/op_kind.h"

namespace cotan {

/// The result of reducing nothing.
Scalar reduction_identity(OpKind kind, DType dtype);

}  // namespace cotan
