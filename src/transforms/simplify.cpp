// Constant folding and common subexpressions, in one pass.
#include <cstring>

#include "ir/elements.h"
#include "ir/graph_state.h"
#include "ops/bodies.h"
#include "ops/rewrite.h"
#include "transforms/loops/rules.h"
#include "transforms/passes.h"
#include "transforms/simplifier.h"

namespace cotan {
namespace {

// Plain evaluation is slow, and runs for every signature. Larger constants are left to hoisting and the real kernels.
constexpr int64_t kMostFoldedElements = 1 << 14;
// Every step of a folded chain stays in memory until the pass ends. Past this much, only shapes and scalars are folded.
constexpr size_t kMostFoldedBytes = 16 << 20;
constexpr int64_t kFewElements = 64;

bool is_uniform(const Tensor& tensor) {
  const auto* bytes = static_cast<const char*>(tensor.raw());
  const size_t size = size_of(tensor.dtype());
  return tensor.element_count() > 0 && std::memcmp(bytes, bytes + size, tensor.byte_count() - size) == 0;
}

/// Gives nothing for a bad index. That is an error only if the node runs, which one in a body may never do.
Tensors evaluate_unless_faulty(const Node& node, const Tensors& operands) try {
  return evaluate(node, operands);
} catch (const Error& error) {
  if (error.kind() != ErrorKind::InvalidArgument || !may_fault(node)) throw;
  return {};
}

/// A loop can lose the carries and ys that nothing reads, and with them some of its operands.
Graph simplify_with_bodies(const Graph& graph) {
  Simplifier simplifier(graph.nodes().size());
  const ValueMap<bool> needed = values_in_demand(graph);
  return remove_dead_nodes(rewrite(graph, [&](const Application& op, size_t index) {
    const Flags results = flags_of_results(needed, graph, index);
    if (has_any(results)) return has_bodies(op.node) ? simplify_bodies(op, results, simplifier) : simplifier.add(op);
    Values zeros;
    for (const TensorType& type : op.node.results) zeros.push_back(simplifier.fill(op.graph, type, 0));
    return zeros;
  }));
}

Digest attributes_of(const Node& node) { return node.attributes ? node.attributes->digest : Digest(); }

size_t hash_of(const Node& node, const Node::Operands& operands) {
  size_t hash = attributes_of(node).low;
  const auto mix = [&](size_t word) { hash = (hash ^ word) * 0x9e3779b97f4a7c15 + 1; };
  mix(static_cast<size_t>(node.kind));
  for (const ValueId operand : operands) mix(size_t{operand.node} << 8 | operand.result);
  for (const int64_t size : node.results[0].shape) mix(size);
  return hash;
}

}  // namespace

Values Simplifier::add(const Application& op) {
  const OpKind kind = op.node.kind;
  if (kind == OpKind::BackendOp || kind == OpKind::Barrier) return copy_node(op);
  if (has_bodies(op.node)) return simplify_bodies(op, Flags(op.node.results.size(), true), *this);
  if (op.node.results.size() == 1 && kind != OpKind::Fill) {
    if (op.type().shape.element_count() == 0) return {fill(op.graph, op.type(), 0)};
    if (const Value simpler = apply_identity(op, *this)) return {simpler};
  }
  Values folded = fold(op);
  return folded.empty() ? find_or_copy(op) : folded;
}

Value Simplifier::add(Graph& graph, OpKind kind, Values operands, AttributesPtr attributes, const TensorType& type) {
  const Node node{kind, {}, {type}, {}, std::move(attributes)};
  return add({graph, node, std::move(operands)})[0];
}

Value Simplifier::fill(Graph& graph, const TensorType& type, Scalar value) {
  if (is_float(type.dtype)) value = value.as<double>();
  return add(graph, OpKind::Fill, {}, make_attributes(FillAttributes{value}), type);
}

Values Simplifier::fold(const Application& op) {
  const int64_t most = folded_bytes_ < kMostFoldedBytes || op.operands.empty() ? kMostFoldedElements : kFewElements;
  const auto is_small = [&](const TensorType& type) { return type.shape.element_count() <= most; };
  const auto is_small_constant = [&](const Value& operand) {
    return operand.id().node < is_constant_.size() && is_constant_[operand.id().node] && is_small(operand.type());
  };
  const bool is_source = op.operands.empty();
  if (is_source ? op.node.kind != OpKind::Constant : op.node.kind == OpKind::Broadcast) return {};
  if (!std::all_of(op.operands.begin(), op.operands.end(), is_small_constant)) return {};
  if (!std::all_of(op.node.results.begin(), op.node.results.end(), is_small)) return {};

  Tensors operands;
  for (const Value& operand : op.operands) operands.push_back(constant_value(operand));
  Values results;
  for (Tensor& result : evaluate_unless_faulty(op.node, operands)) {
    const TensorType type = result.type();
    if (is_uniform(result)) {
      results.push_back(fill(op.graph, type, element(result, 0)));
      continue;
    }
    if (is_source) return {};
    const Node constant{
        OpKind::Constant, {}, {type}, {}, make_attributes(ConstantAttributes{std::move(result).frozen()})};
    const size_t nodes = op.graph.nodes().size();
    results.push_back(find_or_copy({op.graph, constant})[0]);
    if (op.graph.nodes().size() > nodes) folded_bytes_ += type.byte_count();
  }
  return results;
}

Values Simplifier::find_or_copy(const Application& op) {
  const Node::Operands operands = as_operands(op.operands, op.graph);
  const size_t hash = hash_of(op.node, operands);
  for (auto [entry, end] = by_hash_.equal_range(hash); entry != end; ++entry) {
    const Node& other = op.graph.nodes()[entry->second];
    if (other.kind != op.node.kind || other.operands != operands) continue;
    if (other.results == op.node.results && attributes_of(other) == attributes_of(op.node))
      return results_at(op.graph, entry->second);
  }

  Values results = append(op.graph, {op.node.kind, operands, op.node.results, op.node.name, op.node.attributes});
  const uint32_t index = results[0].id().node;
  by_hash_.emplace(hash, index);
  if (is_constant_.size() <= index) is_constant_.resize(2 * index + 1);
  is_constant_[index] = operands.empty() || (op.node.kind == OpKind::Broadcast && is_constant_[operands[0].node]);
  return results;
}

Graph simplify(const Graph& graph) {
  if (has_bodies(graph)) return simplify_with_bodies(graph);
  Simplifier simplifier(graph.nodes().size());
  return remove_dead_nodes(rewrite(graph, [&](const Application& op, size_t) { return simplifier.add(op); }));
}

}  // namespace cotan
