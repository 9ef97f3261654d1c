// Reading values that are stored in 16 bits as they are stored.
#include "compiler/widened.h"

#include "ops/rewrite.h"

namespace cotan {

Value through_views(Value x, const Values& views) {
  for (auto view = views.rbegin(); view != views.rend(); ++view) {
    Node node = view->node();
    node.results[0].dtype = x.dtype();
    x = copy_node({x.graph(), node, {x}})[0];
  }
  return x;
}

Value before_widening(const Value& x) {
  if (!is_widened(x.graph(), x.id())) return x;
  Values views;
  for (Value value = x;; value = x.graph().value(value.node().operands[0])) {
    if (value.node().kind == OpKind::Cast) return through_views(x.graph().value(value.node().operands[0]), views);
    views.push_back(value);
  }
}

Value move_before_widening(const Application& op) {
  if (op.node.kind != OpKind::Gather && op.node.kind != OpKind::Concat) return {};
  Node node = op.node;
  Application narrow{op.graph, node, op.operands};
  const size_t data_operands = node.kind == OpKind::Gather ? 1 : op.operands.size();
  for (size_t index = 0; index < data_operands; ++index) {
    if (!is_widened(op.graph, op[index].id())) return {};
    narrow.operands[index] = before_widening(op[index]);
    if (narrow[index].dtype() != narrow[0].dtype()) return {};
  }
  node.results[0].dtype = narrow[0].dtype();
  return cast(copy_node(narrow)[0], DType::F32);
}

}  // namespace cotan
