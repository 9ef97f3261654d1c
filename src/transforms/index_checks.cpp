#include "transforms/index_checks.h"

#include <cmath>

#include "ir/graph_state.h"
#include "ops/building.h"
#include "ops/linear_cross_entropy.h"
#include "transforms/axes.h"

namespace cotan {
namespace {

struct Labels {
  int64_t classes, ignore_index;
};

/// Of a cross-entropy, which has them as its second operand.
std::optional<Labels> labels_of(const Graph& graph, const Node& node) {
  if (const auto* loss = find_attributes<CrossEntropyAttributes>(node))
    return Labels{graph.type(node.operands[0]).shape[1], loss->ignore_index};
  if (const auto* layer = find_attributes<LinearCrossEntropyAttributes>(node))
    return Labels{graph.type(node.operands[layer->weights_operand()]).shape[0], layer->ignore_index};
  return std::nullopt;
}

/// A bool scalar: whether the node is given an index or a label out of range. Null for a node that takes none.
Value has_bad_index(const Graph& graph, const Node& node) {
  const std::optional<Labels> labels = labels_of(graph, node);
  const std::optional<Lookup> lookup =
      labels ? Lookup{node.operands[1], labels->classes, false} : lookup_of(graph, node);
  if (!lookup) return {};
  const Value indices = graph.value(lookup->indices);
  Value is_outside = (indices < (lookup->wraps ? -lookup->length : 0)) | (indices >= lookup->length);
  if (labels) is_outside = is_outside & not_equal(indices, labels->ignore_index);
  return sum(cast(is_outside, DType::F32)) > 0;
}

/// Dequantized values count, since a device may gather their codes.
bool holds_integers(const Graph& graph, ValueId table) {
  while (op_of(graph.nodes()[table.node]).op_class == OpClass::View) table = graph.nodes()[table.node].operands[0];
  return !is_float(graph.type(table).dtype) || graph.nodes()[table.node].kind == OpKind::Dequantize;
}

}  // namespace

std::optional<Lookup> lookup_of(const Graph& graph, const Node& node) {
  if (node.kind == OpKind::QuantizedGather)
    return Lookup{node.operands[0], graph.type(node.operands[1]).shape[0], true};
  const auto* along = find_attributes<IndexAttributes>(node);
  if (!along) return std::nullopt;
  return Lookup{node.operands[1], graph.type(node.operands[0]).shape[along->axis], along->wraps};
}

Value with_index_checks(const Value& loss) {
  const Graph& graph = loss.graph();
  Value checked = loss;
  const std::vector<bool> is_needed = nodes_behind(graph, {loss.id()});
  for (size_t i = is_needed.size(); i-- > 0;) {
    if (!is_needed[i]) continue;
    const Node& node = graph.nodes()[i];
    // A float that is fetched from outside is NaN already. An integer or a dropped write would go unseen.
    const bool fetches_integers = node.kind == OpKind::QuantizedGather ||
                                  (node.kind == OpKind::Gather && holds_integers(graph, node.operands[0]));
    if (node.kind == OpKind::Scatter || fetches_integers) checked = where(has_bad_index(graph, node), NAN, checked);
  }
  return checked;
}

Graph with_guarded_updates(Graph graph) {
  const std::vector<bool> live = live_nodes(graph);
  Value is_bad;
  for (size_t i = 0; i < live.size(); ++i) {
    const Value own = live[i] ? has_bad_index(graph, graph.nodes()[i]) : Value();
    if (own) is_bad = is_bad ? is_bad | own : own;
  }
  if (!is_bad) return graph;
  for (auto& [param, value] : state_of(graph).updates)
    value = where(is_bad, graph.value(param), graph.value(value)).id();
  return graph;
}

}  // namespace cotan
