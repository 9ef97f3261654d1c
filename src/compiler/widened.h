// Telling an f32 value that is stored in 16 bits, which a device may want to read as it is stored.
#pragma once

#include "ops/op.h"

namespace cotan {

/// Whether a value is a cast of f16 or bf16 to f32, or a view of one.
inline bool is_widened(const Graph& graph, ValueId value) {
  while (op_of(graph.nodes()[value.node]).op_class == OpClass::View) value = graph.nodes()[value.node].operands[0];
  const Node& node = graph.nodes()[value.node];
  if (node.kind != OpKind::Cast || node.results[0].dtype != DType::F32) return false;
  const DType stored = graph.type(node.operands[0]).dtype;
  return stored == DType::F16 || stored == DType::BF16;
}

/// Does to `x` what each of `views` does, from the last to the first.
Value through_views(Value x, const Values& views);

/// If `x` is a cast of f16 or bf16 to f32, or a view of one, the same view of the 16-bit value. Otherwise `x`.
Value before_widening(const Value& x);

/// Turns a gather or concat of casts from one 16-bit type into the cast of a gather or concat. Null for anything else.
Value move_before_widening(const Application& op);

}  // namespace cotan
