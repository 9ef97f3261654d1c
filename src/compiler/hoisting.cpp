// Splitting off the work that depends only on parameters which the graph never updates.
#include "compiler/hoisting.h"

#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "ops/rewrite.h"

namespace cotan {
namespace {

constexpr int64_t kSmallElements = 4096;  // so few may be hoisted whatever they are made from
constexpr size_t kLargeBytes = 64 << 10;  // less may be computed again for each part of a prologue
constexpr size_t kParts = 128;            // a part's weights, which are there twice, are then under 1% of all

/// For each frozen node, whether its result is worth keeping between runs.
std::vector<bool> worth_keeping(const Graph& graph, const std::vector<bool>& frozen) {
  std::vector<bool> is_worth(frozen.size());
  std::vector<int64_t> footprint(frozen.size());  // the stored elements that a node stands for
  for (size_t index = 0; index < frozen.size(); ++index) {
    if (!frozen[index]) continue;
    const Node& node = graph.nodes()[index];
    const OpClass op_class = op_of(node).op_class;
    const int64_t size = node.results[0].shape.element_count();
    int64_t made_from = node.kind == OpKind::Parameter || node.kind == OpKind::Constant ? size : 0;
    for (const ValueId operand : node.operands) made_from = std::min(made_from + footprint[operand.node], size);
    const bool is_compact = size <= std::max(made_from, kSmallElements) || node.kind == OpKind::BackendOp;
    is_worth[index] = is_compact && op_class != OpClass::Source && op_class != OpClass::View;
    footprint[index] = is_worth[index] ? size : made_from;
  }
  return is_worth;
}

/// The frozen values that the rest of the graph reads, looking through those that are not worth keeping.
std::vector<ValueId> find_roots(const Graph& graph, std::span<const Graph::Output> outputs,
                                const std::vector<bool>& is_worth) {
  std::set<ValueId> roots;
  std::vector<bool> stays(is_worth.size());
  const auto need = [&](ValueId id) {
    if (is_worth[id.node]) {
      roots.insert(id);
    } else {
      stays[id.node] = true;
    }
  };
  for (const auto& output : outputs) need(output.id);
  for (const auto& update : graph.updates()) need(update.value);
  for (size_t index = stays.size(); index-- > 0;) {
    if (stays[index]) std::for_each(graph.nodes()[index].operands.begin(), graph.nodes()[index].operands.end(), need);
  }
  return {roots.begin(), roots.end()};
}

/// Whether it may add in an order that depends on the threads. A backend's own steps say all in their attributes.
bool may_sum(const Node& node) {
  const OpClass op_class = op_of(node).op_class;
  return op_class == OpClass::Reduction || (op_class == OpClass::Other && node.kind != OpKind::BackendOp);
}

/// For each frozen node, a hash of it, of all that it depends on, and of the options that could change its bits.
std::vector<Digest> hash_nodes(const Graph& graph, const std::vector<bool>& frozen, const CompileOptions& options) {
  std::vector<Digest> hashes(frozen.size());
  Digester digester;
  for (size_t index = 0; index < frozen.size(); ++index) {
    if (!frozen[index]) continue;
    const Node& node = graph.nodes()[index];
    digester.add(node.kind).add(node.operands.size()).add(node.attributes ? node.attributes->digest : Digest());
    if (node.kind == OpKind::Parameter) digester.add_text(node.name);
    digester.add(options.policy).add(options.compute_units).add(may_sum(node) ? options.threads : 0);
    for (const ValueId operand : node.operands) digester.add(hashes[operand.node]).add(operand.result);
    for (const TensorType& type : node.results) digester.add_type(type);
    hashes[index] = digester.finish();
  }
  return hashes;
}

/// The nodes that these values depend on, in order, not looking past those for which `is_given` holds.
template <class IsGiven>
std::vector<uint32_t> ancestors(const Graph& graph, std::vector<ValueId> pending, const IsGiven& is_given) {
  std::vector<uint32_t> found;
  std::vector<bool> is_found(graph.nodes().size());
  while (!pending.empty()) {
    const ValueId id = pending.back();
    pending.pop_back();
    if (is_found[id.node] || is_given(id)) continue;
    is_found[id.node] = true;
    found.push_back(id.node);
    const auto& operands = graph.nodes()[id.node].operands;
    pending.insert(pending.end(), operands.begin(), operands.end());
  }
  std::ranges::sort(found);
  return found;
}

/// Copies to `target` what `wanted` depends on and `copies` lacks, inputs and parameters included.
void copy_ancestors(const Graph& graph, const std::vector<ValueId>& wanted, ValueMap<Value>& copies, Graph& target,
                    const std::function<bool(ValueId)>& is_given) {
  for (const uint32_t index : ancestors(graph, wanted, is_given)) {
    const Node& node = graph.nodes()[index];
    const auto& [shape, dtype] = node.results[0];
    if (copies[{index, 0}]) continue;
    if (node.kind == OpKind::Input || node.kind == OpKind::Parameter) {
      copies[{index, 0}] =
          node.kind == OpKind::Input ? target.input(node.name, shape, dtype) : target.param(node.name, shape, dtype);
      continue;
    }
    Node renumbered = node;
    for (ValueId& operand : renumbered.operands) operand = copies[operand].id();
    const uint32_t place = append_first(target, std::move(renumbered)).id().node;
    for (uint32_t result = 0; result < node.results.size(); ++result)
      copies[{index, result}] = target.value({place, result});
  }
}

Graph extract(const Graph& graph, const std::vector<ValueId>& outputs) {
  Graph part(graph.name());
  ValueMap<Value> copies(graph);
  copy_ancestors(graph, outputs, copies, part, [](ValueId) { return false; });
  Values results;
  for (const ValueId id : outputs) results.push_back(copies[id]);
  part.set_outputs(results);
  return part;
}

/// For each node, one that stands for all those with which it shares a large value, directly or through others.
std::vector<uint32_t> families_of(const Graph& graph) {
  std::vector<uint32_t> family(graph.nodes().size());
  std::iota(family.begin(), family.end(), 0);
  const auto head_of = [&](uint32_t index) {
    while (family[index] != index) index = family[index] = family[family[index]];
    return index;
  };
  std::vector<bool> is_costly(family.size());
  for (uint32_t index = 0; index < family.size(); ++index) {
    const Node& node = graph.nodes()[index];
    const bool is_free =
        node.kind == OpKind::Fill || node.kind == OpKind::Iota || op_of(node).op_class == OpClass::View;
    is_costly[index] = !is_free && node.results[0].byte_count() >= kLargeBytes;
    for (const ValueId operand : node.operands) {
      if (!is_costly[operand.node]) continue;
      is_costly[index] = true;
      family[head_of(operand.node)] = index;
    }
  }
  for (uint32_t index = 0; index < family.size(); ++index) family[index] = head_of(index);
  return family;
}

}  // namespace

std::vector<bool> frozen_nodes(const Graph& graph) {
  std::vector<bool> frozen(graph.nodes().size(), true);
  for (const auto& input : graph.inputs()) frozen[input.id.node] = false;
  for (const auto& update : graph.updates()) frozen[update.param.node] = false;
  size_t index = 0;
  for (const Node& node : graph.nodes()) {
    for (const ValueId operand : node.operands) frozen[index] = frozen[index] && frozen[operand.node];
    ++index;
  }
  return frozen;
}

HoistedGraph hoist(const Graph& graph, const HoistOptions& options) {
  const std::span<const Graph::Output> all_outputs = graph.outputs();
  const auto outputs = all_outputs.first(all_outputs.size() - options.assumptions);
  const std::vector<bool> frozen = frozen_nodes(graph);
  const std::vector<bool> is_worth = options.enabled ? worth_keeping(graph, frozen) : std::vector<bool>(frozen.size());
  const std::vector<Digest> hashes = hash_nodes(graph, frozen, options.compiled);
  const auto key_of = [&](ValueId id) {
    return fmt::format("{:016x}{:016x}.{}", hashes[id.node].high, hashes[id.node].low, id.result);
  };
  // A weight that several nodes read has a packing step for each.
  std::map<std::string, std::vector<ValueId>> equals;
  std::vector<ValueId> roots;
  for (const ValueId root : find_roots(graph, outputs, is_worth)) {
    std::vector<ValueId>& known = equals[key_of(root)];
    if (known.empty()) roots.push_back(root);
    known.push_back(root);
  }
  const size_t read_roots = roots.size();
  for (const auto& assumption : all_outputs.last(options.assumptions)) roots.push_back(assumption.id);
  HoistedGraph split{Graph(graph.name()), extract(graph, roots)};

  std::vector<ValueId> wanted;
  for (const auto& output : outputs) wanted.push_back(output.id);
  for (const auto& update : graph.updates()) wanted.insert(wanted.end(), {update.param, update.value});
  const auto is_root = [&](ValueId id) { return is_worth[id.node]; };
  std::vector<ValueId> sources;
  for (const uint32_t index : ancestors(graph, wanted, is_root)) {
    const OpKind kind = graph.nodes()[index].kind;
    if (kind == OpKind::Input || kind == OpKind::Parameter) sources.push_back({index, 0});
  }
  ValueMap<Value> copies(graph);
  copy_ancestors(graph, sources, copies, split.main, is_root);

  for (const ValueId root : roots) {
    HoistedValue& value = split.values.emplace_back();
    value.key = key_of(root);
    for (const uint32_t index : ancestors(graph, {root}, [](ValueId) { return false; })) {
      if (graph.nodes()[index].kind == OpKind::Parameter) value.params.push_back(graph.nodes()[index].name);
    }
    if (split.values.size() > read_roots) continue;
    const auto& [shape, dtype] = graph.type(root);
    const Value param = split.main.param(fmt::format("{}#{}", value.key, split.values.size()), shape, dtype);
    for (const ValueId equal : equals.at(value.key)) copies[equal] = param;
  }
  copy_ancestors(graph, wanted, copies, split.main, is_root);
  for (const auto& [name, id] : outputs) split.main.add_output(name, copies[id]);
  for (const auto& [param, value] : graph.updates()) split.main.update(copies[param], copies[value]);
  return split;
}

bool is_all_true(const Tensor& assumption) {
  return std::ranges::all_of(assumption.to_vector<uint8_t>(), std::identity());
}

std::vector<std::vector<size_t>> divide_outputs(const Graph& prologue, const std::vector<size_t>& outputs,
                                                size_t least_bytes) {
  struct Part {
    std::vector<size_t> outputs;
    size_t bytes = 0;
  };
  const std::vector<uint32_t> family = families_of(prologue);
  std::map<uint32_t, Part> families;
  size_t total = 0;
  const auto count = [&](ValueId id) {
    families[family[id.node]].bytes += prologue.type(id).byte_count();
    total += prologue.type(id).byte_count();
  };
  for (const size_t output : outputs) {
    count(prologue.outputs()[output].id);
    families[family[prologue.outputs()[output].id.node]].outputs.push_back(output);
  }
  for (const auto& param : prologue.params()) {
    if (families.contains(family[param.id.node])) count(param.id);
  }

  const size_t enough = std::max(least_bytes, total / kParts);
  std::vector<std::vector<size_t>> parts;
  Part open;
  for (auto& [head, members] : families) {
    if (members.bytes >= enough) {
      parts.push_back(std::move(members.outputs));
      continue;
    }
    open.outputs.insert(open.outputs.end(), members.outputs.begin(), members.outputs.end());
    open.bytes += members.bytes;
    if (open.bytes >= enough) parts.push_back(std::exchange(open, {}).outputs);
  }
  if (!open.outputs.empty()) parts.push_back(std::move(open.outputs));
  for (std::vector<size_t>& part : parts) std::ranges::sort(part);
  return parts;
}

Graph select_outputs(const Graph& prologue, const std::vector<size_t>& outputs) {
  std::vector<ValueId> ids;
  for (const size_t output : outputs) ids.push_back(prologue.outputs()[output].id);
  return extract(prologue, ids);
}

}  // namespace cotan
