// Naming values by their computation, and copying the part of a graph that is still to run.
#include "transforms/stage_graphs.h"

#include <ranges>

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
  if (const Graph::Param* declared = find_param(target, source.name)) return target.value(declared->id);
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
    digester.add(node.kind).add(node.operands.size()).add(node.attributes ? node.attributes->digest : Digest());
    if (is_source(node)) digester.add(node.kind == OpKind::Parameter ? salt_ : 0).add_text(node.name);
    for (const ValueId operand : node.operands) digester.add((*this)[operand]);
    for (const TensorType& type : node.results) digester.add_type(type);
    return digester.finish();
  };
  for (const Node& node : graph.nodes() | std::views::drop(nodes_.size())) {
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

Values StageCut::copy_into(StageGraph& stage) const {
  std::vector<ValueId> copies(computes_.size());  // of each node's first result
  std::map<Digest, ValueId> held;
  const auto copy_of = [&](ValueId id) -> ValueId {
    if (computes_[id.node]) return {copies[id.node].node, copies[id.node].result + id.result};
    const auto [entry, is_new] = held.try_emplace(names_[id]);
    if (is_new) {
      entry->second =
          stage.graph.input(held_input(stage.reads.size()), graph_.type(id).shape, graph_.type(id).dtype).id();
      stage.reads.push_back(names_[id]);
    }
    return entry->second;
  };
  const auto copy = [&](const Node& node) {
    if (is_source(node)) return declare_like(graph_, node, stage.graph).id();
    if (only_hands_on(node)) return copy_of(node.operands[0]);
    Node renumbered = node;
    for (ValueId& operand : renumbered.operands) operand = copy_of(operand);
    return append_first(stage.graph, std::move(renumbered)).id();
  };
  for (uint32_t index = 0; index < computes_.size(); ++index) {
    if (computes_[index]) copies[index] = copy(graph_.nodes()[index]);
  }
  Values results;
  for (const ValueId id : wanted_) results.push_back(stage.graph.value(copy_of(id)));
  return results;
}

StageGraph StageCut::intermediate() const {
  StageGraph stage{Graph(graph_.name())};
  stage.graph.set_outputs(copy_into(stage));
  return stage;
}

StageGraph StageCut::last() const {
  StageGraph stage{Graph(graph_.name())};
  for (const Graph::Param& param : graph_.params()) declare_like(graph_, graph_.nodes()[param.id.node], stage.graph);
  const Values results = copy_into(stage);
  auto result = results.begin();
  for (const Graph::Output& output : graph_.outputs()) stage.graph.add_output(output.name, *result++);
  for (const Graph::Update& update : graph_.updates())
    stage.graph.update(stage.graph.find(graph_.nodes()[update.param.node].name), *result++);
  return stage;
}

}  // namespace cotan
