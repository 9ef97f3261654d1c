// The rewrites that bring a graph to nodes which each have an op in an ML Program, in the order that they run.
// Each may add nodes that a later one deals with, and none adds what an earlier one removed.
#pragma once

#include "ops/rewrite.h"

namespace cotan::coreml {

/// Whether `expand_layers` or the ML Program takes this composite whole.
bool takes_whole(const Graph& graph, const Node& node);

/// Norms, attention and cross-entropy, round Core ML's own `layer_norm` and `softmax`.
Graph expand_layers(const Graph& graph);

/// Convolutions and pools, as the forms of them that Core ML has.
Graph expand_windows(const Graph& graph);

/// Why the node's types cannot be narrowed, or nothing if they can.
std::optional<std::string> type_refusal(const Graph& graph, const Node& node);

struct Narrowed {
  /// Its inputs and outputs are f32, f16 or i32, and other values may be bool too.
  Graph graph;
  /// The i64 nodes whose results may not fit. If there are any, a last output has a flag for each.
  std::vector<std::string> checked;
};
/// Holds every integer in an i32: a u32 by its bits, and the others by value.
Narrowed narrow_types(const Graph& graph);

/// A host tensor as a narrowed graph takes it, with f32 for bf16. Null if it has an i64 that does not fit.
Tensor narrowed(const Tensor& tensor);

/// The longest axis that `expand_primitives` can sort: the square of it fits an i32.
inline constexpr int64_t kLongestSort = 46000;

/// The primitives that Core ML lacks, or whose ties, signs or edges it leaves open.
Graph expand_primitives(const Graph& graph);

/// Gives every node but a reshape, and every input and output, a rank from 1 to 5.
Graph fit_ranks(const Graph& graph);

/// Whether a value is stored in the package, which Core ML asks of some operands.
inline bool is_stored(const Value& value) {
  return value.node().kind == OpKind::Constant || value.node().kind == OpKind::Fill;
}

/// The application's op on other operands. It skips the shape rule, which would make every position an i64.
inline Value repeat(const Application& op, Values operands, const TensorType& result,
                    const AttributesPtr& attributes = {}) {
  const Node node{op.node.kind, {}, {result}, op.node.name, attributes ? attributes : op.node.attributes};
  return copy_node({op.graph, node, std::move(operands)})[0];
}

/// `gather_along` for positions that are known not to be negative.
inline Value take(const Value& x, const Value& positions, int64_t axis) {
  return emit(OpKind::Gather, {x, positions}, make_attributes(IndexAttributes{.axis = axis, .wraps = false}));
}

}  // namespace cotan::coreml
