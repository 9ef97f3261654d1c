// What an op does with bare operands: either its result is bare too, or they take a type.
#pragma once

#include "ops/op.h"

namespace cotan {

/// Whether the op, on these operands of which some are marked, gives a bare value.
bool gives_bare(OpKind kind, const Values& operands);
/// Marks the result of such an op, and gives it.
Value mark_result(const Value& result, const Values& operands);
/// For any other op: its operands, with the bare floats in the type of the first float that is not bare.
Values with_types_taken(OpKind kind, Values operands);

}  // namespace cotan
