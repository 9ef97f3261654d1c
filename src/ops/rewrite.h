// Making one graph from another, node by node. Every pass is built on this.
#pragma once

#include <functional>

#include "ops/op.h"

namespace cotan {

/// Adds a copy of the node on the application's operands, which must have the types that the node had.
Values copy_node(const Application& op);
/// The same, but gives its first result alone.
Value copy_first(const Application& op);

/// Gives a node's results in the new graph, or nothing to have the node copied. `index` is its place in the old graph.
/// Nodes that the rule adds get the old node's name.
using RewriteRule = std::function<Values(const Application& op, size_t index)>;

/// A graph with the same inputs, parameters, outputs and updates, whose other live nodes went through `rule` in order.
/// Dead nodes of `source` are dropped. Those that the rule leaves behind are not.
Graph rewrite(const Graph& source, const RewriteRule& rule);

/// Drops the nodes that no output or update needs. Inputs and parameters stay, and come first.
Graph remove_dead_nodes(Graph graph);

/// The steps of `rewrite`, for passes that change types or the graph's interface.
class Rewriter {
 public:
  /// Builds in `target`, which may already have nodes.
  Rewriter(const Graph& source, Graph& target) : source_(source), target_(target), values_(source) {}

  /// The new value for an old one; null until it is set.
  Value& operator[](ValueId id) { return values_[id]; }
  /// Declares each input and parameter that has no new value yet, as it was.
  void declare_sources();
  /// The same for a new graph, and faster, since it has no names to check against.
  void copy_declarations();
  /// Takes the live nodes that have no new values yet through `rule`, in order. A null rule copies them.
  void run(const RewriteRule& rule = nullptr);
  Values outputs();
  /// Gives the target the source's outputs and updates.
  void finish();

 private:
  const Graph& source_;
  Graph& target_;
  ValueMap<Value> values_;
};

/// A composite's decomposition as a graph of its own, from the node's operands to its results.
Graph decomposition_of(const Node& node, const Types& operands);

/// Builds a copy of `body` in `target`, with `arguments` for its inputs in order, and gives its outputs.
Values inline_graph(const Graph& body, Graph& target, const Values& arguments, const RewriteRule& rule = nullptr);

}  // namespace cotan
