// Making one graph from another, node by node.
#include "ops/rewrite.h"

#include <numeric>

#include "ir/graph_state.h"
#include "ops/loops.h"

namespace cotan {
namespace {

/// Whether the inputs and then the parameters are its first nodes, as after `rewrite`.
bool begins_with_sources(const Graph& graph) {
  uint32_t next = 0;
  const auto is_next = [&](const auto& source) { return source.id.node == next++; };
  return std::ranges::all_of(graph.inputs(), is_next) && std::ranges::all_of(graph.params(), is_next);
}

}  // namespace

Values copy_node(const Application& op) { return results_at(op.graph, copy_first(op).id().node); }

Value copy_first(const Application& op) {
  return append_first(
      op.graph, {op.node.kind, as_operands(op.operands, op.graph), op.node.results, op.node.name, op.node.attributes});
}

void Rewriter::copy_declarations() {
  const GraphState& from = state_of(source_);
  GraphState& to = state_of(target_);
  const auto copy = [&](ValueId id) { return (values_[id] = append_first(target_, from.nodes[id.node])).id(); };
  for (auto& input : to.inputs = from.inputs) input.id = copy(input.id);
  for (auto& param : to.params = from.params) param.id = copy(param.id);
  to.input_index = from.input_index;
  to.param_index = from.param_index;
}

void Rewriter::declare_sources() {
  for (const auto& input : source_.inputs()) {
    const TensorType& type = source_.type(input.id);
    if (!values_[input.id]) values_[input.id] = target_.input(input.name, type.shape, type.dtype, input);
  }
  for (const auto& param : source_.params()) {
    if (values_[param.id]) continue;
    const TensorType& type = source_.type(param.id);
    values_[param.id] = param.value ? target_.param(param.name, param.value, param)
                                    : target_.param(param.name, type.shape, type.dtype, param);
  }
}

void Rewriter::run(const RewriteRule& rule) {
  const std::vector<bool> live = live_nodes(source_);
  Values operands;  // one list serves every node
  const Nodes& nodes = source_.nodes();
  for (uint32_t index = 0; index < live.size(); ++index) {
    if (!live[index] || values_[{index, 0}]) continue;
    const Node& node = nodes[index];
    if (is_placeholder(node)) fail_for_escape();
    Application op{target_, node, std::move(operands)};
    for (const ValueId operand : node.operands) op.operands.push_back(values_[operand]);

    Values results;
    if (rule) {
      const NameScope scope(target_, node.name);
      results = rule(op, index);
    }
    if (results.empty() && node.results.size() == 1) {
      values_[{index, 0}] = copy_first(op);
    } else {
      if (results.empty()) results = copy_node(op);
      for (uint32_t i = 0; i < node.results.size(); ++i) values_[{index, i}] = std::move(results.at(i));
    }
    operands = std::move(op.operands);
    operands.clear();
  }
}

Values Rewriter::outputs() {
  Values values;
  for (const auto& output : source_.outputs()) values.push_back(values_[output.id]);
  return values;
}

void Rewriter::finish() {
  for (const auto& output : source_.outputs()) target_.add_output(output.name, values_[output.id]);
  for (const auto& update : source_.updates()) target_.update(values_[update.param], values_[update.value]);
}

Graph rewrite(const Graph& source, const RewriteRule& rule) {
  Graph target(source.name());
  Rewriter rewriter(source, target);
  rewriter.copy_declarations();
  rewriter.run(rule);
  rewriter.finish();
  return target;
}

Graph remove_dead_nodes(Graph graph) {
  if (!begins_with_sources(graph)) return rewrite(graph, nullptr);
  const std::vector<bool> live = live_nodes(graph);
  GraphState& state = state_of(graph);
  std::vector<uint32_t> places(live.size());
  auto end = static_cast<uint32_t>(state.inputs.size() + state.params.size());
  std::iota(places.begin(), places.begin() + end, 0);
  for (uint32_t index = end; index < live.size(); ++index) {
    if (!live[index]) continue;
    places[index] = end++;
    if (places[index] == index) continue;
    Node& node = state.nodes[places[index]] = std::move(state.nodes[index]);
    for (ValueId& operand : node.operands) operand.node = places[operand.node];
  }
  state.nodes.erase(state.nodes.begin() + end, state.nodes.end());
  Frame frame = std::move(state.frames.back());
  for (Graph::Output& output : frame.outputs) output.id.node = places[output.id.node];
  for (Graph::Update& update : state.updates) update.value.node = places[update.value.node];
  // What a builder left goes by the old places.
  state.frames.assign(1, {});
  state.frames[0].outputs = std::move(frame.outputs);
  state.frames[0].output_index = std::move(frame.output_index);
  state.labels.clear();
  state.known.clear();
  state.is_constant.clear();
  state.annotations.clear();
  return graph;
}

Graph decomposition_of(const Node& node, const Types& operands) {
  Graph body;
  Application op{body, node};
  for (const TensorType& type : operands) {
    op.operands.push_back(body.input(std::to_string(op.operands.size()), type.shape, type.dtype));
  }
  {
    // An error in a part should lead the user to the whole.
    const NameScope scope(body, node.name.empty() ? SharedText(to_string(node.kind)) : node.name);
    body.set_outputs(op_of(node).decompose(op));
  }
  return body;
}

Values inline_graph(const Graph& body, Graph& target, const Values& arguments, const RewriteRule& rule) {
  Rewriter rewriter(body, target);
  for (size_t i = 0; i < arguments.size(); ++i) rewriter[body.inputs().at(i).id] = arguments[i];
  rewriter.declare_sources();
  rewriter.run(rule);
  return rewriter.outputs();
}

}  // namespace cotan
