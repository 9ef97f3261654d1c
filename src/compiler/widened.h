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

}  // namespace cotan
