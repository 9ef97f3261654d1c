// Computing a value while its graph is still being built, as shape arithmetic needs.
#include <unordered_set>

#include "cotan/transforms.h"
#include "ir/elements.h"
#include "ir/graph_state.h"
#include "ops/op.h"
#include "transforms/passes.h"

namespace cotan {
namespace {

constexpr int64_t kMostKnownElements = 4096;  // of one input: the cache keeps a copy, and compares it on every call
constexpr double kMostKnownWork = 1 << 28;    // terms, of which the plain evaluation takes seconds

bool is_source(const Node& node) { return node.kind == OpKind::Input || node.kind == OpKind::Parameter; }

/// The terms that a node's plain evaluation goes through, roughly.
double work_of(const Graph& graph, const Node& node) {
  if (node.kind == OpKind::Constant) return 0;
  double elements = 0, terms = 1;
  for (const TensorType& type : node.results) elements += static_cast<double>(type.shape.element_count());
  if (node.kind == OpKind::MatMul) terms = static_cast<double>(graph.type(node.operands[0]).shape[-1]);
  if (node.kind == OpKind::Attention) terms = static_cast<double>(graph.type(node.operands[1]).shape[1]);
  if (const auto* along = find_attributes<WindowAttributes>(node)) {
    if (node.kind == OpKind::Conv) terms = static_cast<double>(graph.type(node.operands[1]).shape[1]);
    for (const int64_t taps : along->window) terms *= static_cast<double>(taps);
  }
  return elements * terms;
}

/// The nodes that the value needs and that are not known yet, in order. Nothing if they would take too long.
std::optional<std::vector<uint32_t>> unknown_nodes(const Value& value) {
  const Graph& graph = value.graph();
  std::vector<uint32_t> nodes;
  std::unordered_set<uint32_t> seen;
  const auto visit = [&](ValueId id) {
    if (!state_of(graph).known.contains(id.node) && seen.insert(id.node).second) nodes.push_back(id.node);
  };
  visit(value.id());
  double work = 0;
  for (size_t next = 0; next < nodes.size(); ++next) {
    const Node& node = graph.nodes()[nodes[next]];
    if (!is_source(node)) work += work_of(graph, node);
    if (work > kMostKnownWork) return std::nullopt;
    std::ranges::for_each(node.operands, visit);
  }
  std::ranges::sort(nodes);
  return nodes;
}

Tensor read_source(const Graph& graph, const Node& node, const Node& wanted) {
  const auto refuse = [&](std::string_view why) {
    fail(ErrorKind::Unsupported, "the result of {} is needed when compiling, but depends on the {} \"{}\", {}",
         describe_node(wanted), node.kind, node.name, why);
  };
  const TensorType& type = node.results[0];
  if (node.kind == OpKind::Parameter) refuse("which may change");
  if (type.shape.element_count() > kMostKnownElements)
    refuse(fmt::format("which has over {} elements", kMostKnownElements));
  const auto& arguments = state_of(graph).frames.front().arguments;
  const auto argument = arguments.find(node.name);
  if (argument == arguments.end() || !argument->second.read) refuse("whose value was not given");
  TensorArg given = argument->second.read();
  given.is_flat = argument->second.is_flat;
  return conform(given, type, "input", node.name);
}

/// Null if it would take too long.
Tensor compute(const Value& value) {
  const Graph& graph = value.graph();
  auto& known = state_of(graph).known;
  const std::optional<std::vector<uint32_t>> nodes = unknown_nodes(value);
  if (!nodes) return {};
  for (const uint32_t index : *nodes) {
    const Node& node = graph.nodes()[index];
    Tensors operands;
    for (const ValueId operand : node.operands) operands.push_back(known[operand.node][operand.result]);
    Tensors results = is_source(node) ? Tensors{read_source(graph, node, value.node())} : evaluate(node, operands);
    for (Tensor& result : results) result = std::move(result).frozen();
    known[index] = std::move(results);
  }
  return known[value.id().node][value.id().result];
}

}  // namespace

Tensor known_value(const Value& value) {
  if (Tensor result = compute(value)) return result;
  fail(ErrorKind::Unsupported,
       "the result of {} is needed when compiling, but takes more than the limit, {:.0f} operations",
       describe_node(value.node()), kMostKnownWork);
}

Tensor constant_value(const Value& value) {
  const auto& nodes = value.graph().nodes();
  std::vector<bool>& is_constant = state_of(value.graph()).is_constant;
  while (is_constant.size() <= value.id().node) {
    const Node& node = nodes[is_constant.size()];
    is_constant.push_back(!is_source(node) && std::all_of(node.operands.begin(), node.operands.end(),
                                                          [&](ValueId operand) { return is_constant[operand.node]; }));
  }
  return is_constant[value.id().node] ? compute(value) : Tensor();
}

}  // namespace cotan
