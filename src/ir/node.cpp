// Adding nodes to a graph, and the basic questions about them.
#include "ir/node.h"

#include "ir/graph_state.h"

namespace cotan {

SharedText::SharedText(std::string text)
    : text_(text.empty() ? nullptr : std::make_shared<const std::string>(std::move(text))) {}

const std::string& SharedText::text() const {
  static const std::string& kEmpty = *new std::string;
  return text_ ? *text_ : kEmpty;
}

Attributes::Attributes(const std::type_info& held, std::string described)
    : type(held), text(std::move(described)), digest(digest_of(text.data(), text.size())) {}

std::string describe_node(std::string_view op, std::string_view name) {
  return name.empty() || name == op ? std::string(op) : fmt::format("{} (node \"{}\")", op, name);
}

std::string describe_node(const Node& node) { return describe_node(to_string(node.kind), node.name); }

std::string describe(const ConstantAttributes& constant) {
  const std::string shown = to_string(constant.value);
  std::string elements = shown.substr(shown.find('{'));
  if (!elements.ends_with("...}")) return elements;
  const Digest hash = digest_of(constant.value.raw(), constant.value.byte_count());
  return fmt::format("{} hash={:016x}{:016x}", elements, hash.high, hash.low);
}

std::string describe(const FillAttributes& fill) { return to_string(fill.value); }
std::string describe(const AxisAttributes& along) { return fmt::format("axis={}", along.axis); }

Value append_first(Graph& graph, Node node) {
  GraphState& state = state_of(graph);
  if (node.name.empty()) node.name = state.scope;
  const auto index = static_cast<uint32_t>(state.nodes.size());
  state.nodes.push_back(std::move(node));
  return graph.value({index, 0});
}

Values append(Graph& graph, Node node) { return results_at(graph, append_first(graph, std::move(node)).id().node); }

Values results_at(const Graph& graph, uint32_t node) {
  Values results(graph.nodes()[node].results.size());
  for (uint32_t result = 0; result < results.size(); ++result) results[result] = graph.value({node, result});
  return results;
}

Node::Operands as_operands(const Values& values, const Graph& graph) {
  Node::Operands ids;
  for (const Value& value : values) {
    if (&value.graph() != &graph) {
      fail(ErrorKind::InvalidArgument, "the result of {} belongs to another graph than this \"{}\"",
           describe_node(value.node()), graph.name());
    }
    ids.push_back(value.id());
  }
  return ids;
}

std::vector<ValueId> ids_of(const Values& values, const Graph& graph) { return as_operands(values, graph); }

Values values_of(std::span<const ValueId> ids, const Graph& graph) {
  Values values;
  values.reserve(ids.size());
  for (const ValueId id : ids) values.push_back(graph.value(id));
  return values;
}

std::vector<bool> live_nodes(const Graph& graph) {
  const auto& nodes = graph.nodes();
  std::vector<bool> live(nodes.size());
  for (const auto& output : graph.outputs()) live[output.id.node] = true;
  for (const auto& update : graph.updates()) live[update.param.node] = live[update.value.node] = true;
  for (size_t index = nodes.size(); index-- > 0;) {
    if (nodes[index].kind == OpKind::Guard) live[index] = true;
    if (!live[index]) continue;
    for (const ValueId operand : nodes[index].operands) live[operand.node] = true;
  }
  return live;
}

std::vector<uint32_t> results_before(const Graph& graph) {
  std::vector<uint32_t> counts(graph.nodes().size() + 1);
  uint32_t* count = counts.data();
  for (const Node& node : graph.nodes()) {
    count[1] = count[0] + node.results.size();
    ++count;
  }
  return counts;
}

ValueMap<int> count_uses(const Graph& graph) {
  ValueMap<int> uses(graph);
  const std::vector<bool> live = live_nodes(graph);
  for (size_t index = 0; index < live.size(); ++index) {
    if (!live[index]) continue;
    for (const ValueId operand : graph.nodes()[index].operands) ++uses[operand];
  }
  for (const auto& output : graph.outputs()) ++uses[output.id];
  for (const auto& update : graph.updates()) ++uses[update.value];
  return uses;
}

}  // namespace cotan
