// Computing a value while its graph is still being built, as shape arithmetic needs.
#include "cotan/transforms.h"
#include "ir/elements.h"
#include "ir/graph_state.h"
#include "ops/op.h"
#include "transforms/passes.h"

namespace cotan {
namespace {

constexpr int64_t kMostKnownElements = 4096;  // of one input: the cache keeps a copy, and compares it on every call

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

}  // namespace

Tensor known_value(const Value& value) {
  const Graph& graph = value.graph();
  auto& known = state_of(graph).known;
  std::vector<uint32_t> pending{value.id().node};
  while (!pending.empty()) {
    const uint32_t index = pending.back();
    const Node& node = graph.nodes()[index];
    const size_t waiting = pending.size();
    Tensors operands;
    for (const ValueId operand : node.operands) {
      if (const auto found = known.find(operand.node); found != known.end()) {
        operands.push_back(found->second[operand.result]);
      } else {
        pending.push_back(operand.node);
      }
    }
    if (pending.size() > waiting) continue;
    pending.pop_back();
    if (known.contains(index)) continue;
    const bool is_source = node.kind == OpKind::Input || node.kind == OpKind::Parameter;
    Tensors results = is_source ? Tensors{read_source(graph, node, value.node())} : evaluate(node, operands);
    for (Tensor& result : results) result = std::move(result).frozen();
    known[index] = std::move(results);
  }
  return known[value.id().node][value.id().result];
}

Tensor constant_value(const Value& value) {
  const auto& nodes = value.graph().nodes();
  std::vector<bool>& is_constant = state_of(value.graph()).is_constant;
  while (is_constant.size() <= value.id().node) {
    const Node& node = nodes[is_constant.size()];
    is_constant.push_back(node.kind != OpKind::Input && node.kind != OpKind::Parameter &&
                          std::all_of(node.operands.begin(), node.operands.end(),
                                      [&](ValueId operand) { return is_constant[operand.node]; }));
  }
  return is_constant[value.id().node] ? known_value(value) : Tensor();
}

}  // namespace cotan
