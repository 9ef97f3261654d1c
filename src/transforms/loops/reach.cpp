// Dependence through a body, repeated until the carries settle.
#include "transforms/loops/reach.h"

#include "ops/bodies.h"

namespace cotan {
namespace {

bool passes(const Node& node, const TensorType& type, Follow follow) {
  return follow == Follow::Values || (node.kind != OpKind::StopGradient && is_float(type.dtype));
}

Flags outputs_reached(const Graph& body, const Flags& inputs, Follow follow) {
  const ValueMap<bool> reached = values_reached(body, inputs, follow);
  Flags outputs;
  for (const Graph::Output& output : body.outputs()) outputs.push_back(reached[output.id]);
  return outputs;
}

Flags inputs_read(const Graph& body, const Flags& outputs, Follow follow) {
  Flags is_read(body.nodes().size());
  const auto read = [&](ValueId id) {
    if (passes(body.nodes()[id.node], body.type(id), follow)) is_read[id.node] = true;
  };
  for (size_t i = 0; i < outputs.size(); ++i)
    if (outputs[i]) read(body.outputs()[i].id);
  for (size_t index = is_read.size(); index-- > 0;)
    if (is_read[index]) std::ranges::for_each(body.nodes()[index].operands, read);
  Flags inputs;
  for (const Graph::Input& input : body.inputs()) inputs.push_back(is_read[input.id.node]);
  return inputs;
}

/// Sets the first `count` flags that are set in `others`. Tells whether that changed any.
bool merge(Flags& flags, const Flags& others, size_t count) {
  bool has_changed = false;
  for (size_t i = 0; i < count; ++i)
    if (others[i] && !flags[i]) flags[i] = has_changed = true;
  return has_changed;
}

using Crossing = Flags (*)(const Graph& body, const Flags& from, Follow follow);

/// Takes the flags at one end of the bodies to the other, and those of the carries round again.
Flags cross(const Node& node, Flags& from, Crossing crossing, Follow follow) {
  if (const auto* branches = find_attributes<CondAttributes>(node)) {
    Flags to = crossing(*branches->if_true, from, follow);
    merge(to, crossing(*branches->if_false, from, follow), to.size());
    return to;
  }
  const auto& loop = attributes<LoopAttributes>(node);
  Flags to = crossing(*loop.body, from, follow);
  while (merge(from, to, loop.carries)) to = crossing(*loop.body, from, follow);
  merge(to, from, loop.carries);
  return to;
}

}  // namespace

ValueMap<bool> values_reached(const Graph& body, const Flags& inputs, Follow follow) {
  ValueMap<bool> reached(body);
  for (size_t i = 0; i < inputs.size(); ++i) reached[body.inputs()[i].id] = inputs[i];
  for (uint32_t index = 0; index < body.nodes().size(); ++index) {
    const Node& node = body.nodes()[index];
    if (std::ranges::none_of(node.operands, [&](ValueId operand) { return reached[operand]; })) continue;
    for (uint32_t result = 0; result < node.results.size(); ++result)
      reached[{index, result}] = passes(node, node.results[result], follow);
  }
  return reached;
}

Reach reach_from(const Node& node, const Flags& operands, Follow follow) {
  Reach reach{.inputs = part_of(operands, node.kind == OpKind::Cond ? 1 : 0)};
  reach.results = cross(node, reach.inputs, outputs_reached, follow);
  return reach;
}

Reach reach_to(const Node& node, const Flags& results, Follow follow) {
  Reach reach{.results = results};
  if (node.kind == OpKind::While && follow == Follow::Values) reach.results[0] = true;
  reach.inputs = cross(node, reach.results, inputs_read, follow);
  return reach;
}

Flags operands_reaching(const Node& node, const Flags& results, Follow follow) {
  Flags operands = has_bodies(node) ? reach_to(node, results, follow).inputs : Flags();
  operands.insert(operands.begin(), node.operands.size() - operands.size(), true);
  return operands;
}

Value xs_behind(const Application& loop, ValueId id) {
  const auto& given = loop.attributes<LoopAttributes>();
  const Graph& body = *given.body;
  if (body.nodes()[id.node].kind == OpKind::Reshape) id = body.nodes()[id.node].operands[0];
  for (size_t i = given.carries; i < given.first_invariant(); ++i)
    if (body.inputs()[i].id == id) return loop[i];
  return {};
}

Flags flags_of_results(const ValueMap<bool>& flags, const Graph& graph, uint32_t node) {
  Flags results(graph.nodes()[node].results.size());
  for (uint32_t result = 0; result < results.size(); ++result) results[result] = flags[{node, result}];
  return results;
}

Flags flags_of(const Values& values) {
  Flags flags;
  for (const Value& value : values) flags.push_back(bool(value));
  return flags;
}

bool has_any(const Flags& flags) { return std::ranges::count(flags, true) > 0; }

}  // namespace cotan
