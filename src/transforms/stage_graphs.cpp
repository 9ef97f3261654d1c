// Naming values by their computation, and copying the part of a graph that is still to run.
#include "transforms/stage_graphs.h"

#include "ops/guard.h"
#include "ops/rewrite.h"
#include "transforms/staging.h"

namespace cotan {
namespace {

/// Whether the node gives its first operand, and has the others only for differentiation, which a stage is past.
bool only_hands_on(const Node& node) {
  return node.kind == OpKind::CustomGradient || node.kind == OpKind::StraightThrough;
}

std::span<const ValueId> operands_read(const Node& node) {
  return std::span(node.operands).first(only_hands_on(node) ? 1 : node.operands.size());
}

bool is_source(const Node& node) { return node.kind == OpKind::Input || node.kind == OpKind::Parameter; }

Value declare_like(const Graph& graph, const Node& source, Graph& target) {
  const auto& [shape, dtype] = source.results[0];
  if (source.kind == OpKind::Input) return target.input(source.name, shape, dtype, *find_input(graph, source.name));
  const Graph::Param& param = *find_param(graph, source.name);
  return param.value ? target.param(param.name, param.value, param) : target.param(param.name, shape, dtype, param);
}

std::vector<ValueId> without_repeats(std::vector<ValueId> ids) {
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  return ids;
}

}  // namespace

void ValueNames::catch_up_with(const Graph& graph) {
  Digester digester;
  const auto name_of = [&](const Node& node) {
    if (node.kind == OpKind::Guard) return attributes<GuardAttributes>(node).carried;
    if (only_hands_on(node)) return (*this)[node.operands[0]];
    digester.add(node.kind).add(node.kind == OpKind::Parameter ? salt_ : 0).add(node.operands.size());
    digester.add_text(is_source(node) ? node.name : node.attributes ? node.attributes->text : std::string_view());
    for (const ValueId operand : node.operands) digester.add((*this)[operand]);
    for (const TensorType& type : node.results) digester.add_type(type);
    return digester.finish();
  };
  while (nodes_.size() < graph.nodes().size()) {
    const Node& node = graph.nodes()[nodes_.size()];
    const bool reads_data = std::ranges::any_of(node.operands, [&](ValueId id) { return follows_inputs(id); });
    follows_inputs_.push_back(reads_data || node.kind == OpKind::Input || node.kind == OpKind::Guard);
    nodes_.push_back(name_of(node));
  }
}

Digest structure_of(const Graph& graph) {
  ValueNames names;
  names.catch_up_with(graph);
  Digester digester;
  for (const auto& [name, id] : graph.outputs()) digester.add_text(name).add(names[id]);
  for (const Graph::Input& input : graph.inputs()) digester.add_text(input.fill ? to_string(*input.fill) : "");
  for (const Graph::Param& param : graph.params()) digester.add(names[param.id]);
  return digester.finish();
}

std::string held_input(size_t place) { return fmt::format("stage/value{}", place); }

StageCut::StageCut(const Graph& graph, const ValueNames& names, IsHeld is_held, const std::vector<ValueId>& wanted)
    : graph_(graph), names_(names), is_held_(std::move(is_held)), wanted_(wanted), computes_(graph.nodes().size()) {
  for (std::vector<ValueId> pending = wanted; !pending.empty();) {
    const ValueId id = pending.back();
    pending.pop_back();
    if (computes_[id.node] || this->is_held(id)) continue;
    const Node& node = graph.nodes()[id.node];
    if (node.kind == OpKind::Guard) fail(ErrorKind::Internal, "{} is from another call", describe_node(node));
    computes_[id.node] = true;
    std::ranges::copy(operands_read(node), std::back_inserter(pending));
  }
}

void StageCut::keep(ValueId id, std::vector<ValueId>& kept) const {
  const auto is_free = [](const Node& node) { return op_of(node).op_class == OpClass::View || only_hands_on(node); };
  while (!is_held(id) && is_free(graph_.nodes()[id.node])) id = graph_.nodes()[id.node].operands[0];
  // What follows from parameters alone is hoisted wherever it is read.
  if (!is_held(id) && names_.follows_inputs(id) && !is_source(graph_.nodes()[id.node])) kept.push_back(id);
}

std::vector<ValueId> StageCut::worth_keeping(const Values& needed) const {
  std::vector<ValueId> kept, pending = ids_of(needed, graph_);
  std::vector<bool> is_seen(computes_.size());
  while (!pending.empty()) {
    const ValueId id = pending.back();
    pending.pop_back();
    if (!names_.follows_inputs(id) || is_seen[id.node] || is_held(id)) continue;
    if (computes_[id.node]) {
      keep(id, kept);
    } else {
      is_seen[id.node] = true;
      std::ranges::copy(operands_read(graph_.nodes()[id.node]), std::back_inserter(pending));
    }
  }
  return without_repeats(std::move(kept));
}

std::vector<ValueId> StageCut::early_results() const {
  auto guard = static_cast<uint32_t>(computes_.size());
  while (guard > 0) {
    if (graph_.nodes()[--guard].kind == OpKind::Guard) break;
  }
  bool has_work = false;
  for (uint32_t index = 0; index < guard && !has_work; ++index)
    has_work = computes_[index] && names_.follows_inputs({index, 0}) && is_costly(graph_.nodes()[index]);
  if (!has_work) return {};

  std::vector<ValueId> kept;
  const auto keep_if_early = [&](ValueId id) {
    if (id.node < guard) keep(id, kept);
  };
  std::ranges::for_each(wanted_, keep_if_early);
  for (uint32_t index = guard; index < computes_.size(); ++index) {
    if (computes_[index]) std::ranges::for_each(operands_read(graph_.nodes()[index]), keep_if_early);
  }
  return without_repeats(std::move(kept));
}

void StageCut::copy_into(StageGraph& stage, ValueMap<Value>& copies) const {
  std::map<Digest, Value> held;
  const auto copy_of = [&](ValueId id) -> const Value& {
    if (copies[id]) return copies[id];
    Value& input = held[names_[id]];
    if (!input) {
      input = stage.graph.input(held_input(stage.reads.size()), graph_.type(id).shape, graph_.type(id).dtype);
      stage.reads.push_back(names_[id]);
    }
    return copies[id] = input;
  };
  for (uint32_t index = 0; index < computes_.size(); ++index) {
    const Node& node = graph_.nodes()[index];
    if (!computes_[index] || copies[{index, 0}]) continue;
    Application op{stage.graph, node};
    for (const ValueId operand : operands_read(node)) op.operands.push_back(copy_of(operand));
    const Values results = is_source(node)       ? Values{declare_like(graph_, node, stage.graph)}
                           : only_hands_on(node) ? op.operands
                                                 : copy_node(op);
    for (uint32_t result = 0; result < results.size(); ++result) copies[{index, result}] = results[result];
  }
  std::ranges::for_each(wanted_, copy_of);
}

StageGraph StageCut::intermediate(const std::vector<ValueId>& outputs) const {
  StageGraph stage{Graph(graph_.name())};
  ValueMap<Value> copies(graph_);
  copy_into(stage, copies);
  Values results;
  for (const ValueId id : outputs) results.push_back(copies[id]);
  stage.graph.set_outputs(results);
  return stage;
}

StageGraph StageCut::last() const {
  StageGraph stage{Graph(graph_.name())};
  ValueMap<Value> copies(graph_);
  for (const Graph::Param& param : graph_.params())
    copies[param.id] = declare_like(graph_, graph_.nodes()[param.id.node], stage.graph);
  copy_into(stage, copies);
  for (const auto& [name, id] : graph_.outputs()) stage.graph.add_output(name, copies[id]);
  for (const auto& [param, value] : graph_.updates()) stage.graph.update(copies[param], copies[value]);
  return stage;
}

}  // namespace cotan
