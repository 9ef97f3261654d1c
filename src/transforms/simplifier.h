// Adds nodes to a graph in their simplest form. The identities in algebra.cpp build through it.
#pragma once

#include <memory_resource>
#include <unordered_map>

#include "ops/op.h"

namespace cotan {

class Simplifier {
 public:
  explicit Simplifier(size_t expected_nodes) { by_hash_.reserve(expected_nodes); }

  /// The node's results, after folding it, rewriting it, or finding an equal node.
  Values add(const Application& op);
  /// The same for a node that an identity makes, which has one result.
  Value add(Graph& graph, OpKind kind, Values operands, AttributesPtr attributes, const TensorType& type);
  Value fill(Graph& graph, const TensorType& type, Scalar value);
  /// Adds the node as it is, unless there is an equal one.
  Values find_or_copy(const Application& op);

 private:
  Values fold(const Application& op);

  std::pmr::monotonic_buffer_resource memory_;
  std::pmr::unordered_multimap<size_t, uint32_t> by_hash_{&memory_};
  std::vector<bool> is_constant_;
  size_t folded_bytes_ = 0;  ///< Of the constants that folding has made.
};

/// The first result by an identity, or null if none applies. The operands are already simplified.
/// An identity keeps every derivative too, since differentiation comes after it.
Value apply_identity(const Application& op, Simplifier& simplifier);

}  // namespace cotan
