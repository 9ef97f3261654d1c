// Computing a value while its graph is still being built, as shape arithmetic needs.
#include <unordered_set>

#include "cotan/transforms.h"
#include "ir/elements.h"
#include "ir/graph_state.h"
#include "ops/op.h"
#include "transforms/passes.h"
#include "transforms/streaming.h"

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
  if (node.kind == OpKind::MatMul || node.kind == OpKind::IntegerMatMul)
    terms = static_cast<double>(graph.type(node.operands[0]).shape[-1]);
  if (node.kind == OpKind::Attention) terms = static_cast<double>(graph.type(node.operands[1]).shape[1]);
  if (const auto* along = find_attributes<WindowAttributes>(node)) {
    if (node.kind == OpKind::Conv || node.kind == OpKind::IntegerConv)
      terms = static_cast<double>(graph.type(node.operands[1]).shape[1]);
    for (const int64_t taps : along->window) terms *= static_cast<double>(taps);
  }
  return elements * terms;
}

/// The nodes that the value needs and that are not known yet, in order. Nothing if they would take too long, where
/// the work of one that can be streamed counts `streaming_cost` times.
std::optional<std::vector<uint32_t>> unknown_nodes(const Value& value, double streaming_cost) {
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
    if (!is_source(node)) work += work_of(graph, node) * (can_stream(graph, node) ? streaming_cost : 1);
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

/// Small nodes are quicker to evaluate whole, and a reshape of what is known shares its data.
bool is_worth_streaming(const Graph& graph, const Node& node) {
  const auto is_known = [&](ValueId id) { return state_of(graph).known.contains(id.node); };
  const bool is_quick = node.results[0].shape.element_count() <= kStreamedElements || node.kind == OpKind::Reshape;
  return !(is_quick && std::ranges::all_of(node.operands, is_known)) && can_stream(graph, node);
}

/// Makes a node known, whose operands are known or can be streamed.
void compute_node(const Graph& graph, uint32_t index, const Node& wanted) {
  auto& known = state_of(graph).known;
  if (known.contains(index)) return;
  const Node& node = graph.nodes()[index];
  Tensors results;
  if (is_source(node)) {
    results = {read_source(graph, node, wanted)};
  } else if (is_worth_streaming(graph, node)) {
    results = {stream_whole(graph, {index, 0})};
  } else {
    Tensors operands;
    for (const ValueId operand : node.operands) {
      compute_node(graph, operand.node, wanted);
      operands.push_back(known[operand.node][operand.result]);
    }
    results = evaluate(node, operands);
  }
  for (Tensor& result : results) result = std::move(result).frozen();
  known[index] = std::move(results);
}

/// Computes all that a value needs, but for the large steps that can be streamed. False if it would take too long.
bool prepare(const Value& value, double streaming_cost) {
  constexpr int kMostStreamedSteps = 64;  // bounds the recursion, and the work on a step that several others read
  const Graph& graph = value.graph();
  const std::optional<std::vector<uint32_t>> nodes = unknown_nodes(value, streaming_cost);
  if (!nodes) return false;
  std::unordered_map<uint32_t, int> streamed_steps;
  for (const uint32_t index : *nodes) {
    const Node& node = graph.nodes()[index];
    int steps = 1;
    for (const ValueId operand : node.operands) {
      if (const auto found = streamed_steps.find(operand.node); found != streamed_steps.end()) steps += found->second;
    }
    const bool is_large = node.results[0].shape.element_count() > kStreamedElements;
    if (is_large && steps <= kMostStreamedSteps && is_worth_streaming(graph, node)) {
      streamed_steps[index] = steps;
    } else {
      compute_node(graph, index, value.node());
    }
  }
  return true;
}

/// Null if it would take too long.
Tensor compute(const Value& value) {
  if (!prepare(value, 1)) return {};
  compute_node(value.graph(), value.id().node, value.node());
  return state_of(value.graph()).known[value.id().node][value.id().result];
}

bool is_constant(const Value& value) {
  const auto& nodes = value.graph().nodes();
  std::vector<bool>& flags = state_of(value.graph()).is_constant;
  while (flags.size() <= value.id().node) {
    const Node& node = nodes[flags.size()];
    flags.push_back(!is_source(node) &&
                    std::ranges::all_of(node.operands, [&](ValueId operand) { return bool(flags[operand.node]); }));
  }
  return flags[value.id().node];
}

}  // namespace

Tensor known_value(const Value& value) {
  if (Tensor result = compute(value)) return result;
  fail(ErrorKind::Unsupported,
       "the result of {} is needed when compiling, but takes more than the limit, {:.0f} operations",
       describe_node(value.node()), kMostKnownWork);
}

Tensor constant_value(const Value& value) { return is_constant(value) ? compute(value) : Tensor(); }

ConstantReader constant_reader(const Value& value) {
  constexpr double kStreamingCost =
      1.0 / 16;  // enough for the mask of 20,000 tokens, which would take gigabytes to run
  if (!is_constant(value) || !prepare(value, kStreamingCost)) return nullptr;
  return [value](int64_t begin, int64_t end) { return stream(value.graph(), value.id(), begin, end); };
}

}  // namespace cotan
