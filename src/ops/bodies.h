// Making the bodies of loops and branches, and passes that reach into them.
//
// A rule that changes a loop builds it anew: it inlines the old body in the outer graph, on placeholders and on the
// invariants themselves, and lets a `LoopBuilder` cut that out. So no rule keeps count of which operands are needed.
#pragma once

#include "ops/loops.h"
#include "ops/rewrite.h"

namespace cotan {

template <class T>
std::vector<T> part_of(const std::vector<T>& all, size_t begin, size_t end = SIZE_MAX) {
  return {all.begin() + begin, all.begin() + std::min(end, all.size())};
}

template <class T>
std::vector<T> joined(std::vector<T> front, const std::vector<T>& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

std::vector<ValueId> input_ids(const Graph& graph);
std::vector<ValueId> output_ids(const Graph& graph);
/// An input or a parameter that goes by its position, and is named after it.
Value add_input(Graph& body, const TensorType& type);
Value add_param(Graph& body, const TensorType& type);

/// The part of a graph that computes some values from others, which are given.
class Excerpt {
 public:
  /// Walks back from `wanted`, and stops at inputs, at parameters, and where `is_given` holds.
  Excerpt(const Graph& source, std::vector<ValueId> wanted, const std::function<bool(ValueId)>& is_given);

  /// Where it stopped, in the graph's order.
  const std::vector<ValueId>& given() const { return given_; }
  /// Adds the nodes to `target`, through `rule` if there is one, and gives the wanted values.
  Values copy_to(Graph& target, const std::function<Value(ValueId)>& value_of_given,
                 const RewriteRule& rule = nullptr) const;

 private:
  const Graph& source_;
  std::vector<ValueId> wanted_, given_;
  std::vector<uint32_t> nodes_;
};

/// The nodes that are added to the graph while it lives become a loop's body, as far as that needs them. Whatever
/// they read of earlier ones becomes an invariant.
class LoopBuilder {
 public:
  explicit LoopBuilder(Graph& graph) : graph_(graph), first_(graph.nodes().size()) {}

  /// These give the placeholder that the body reads, which is a new one unless it is given.
  Value add_carry(const Value& init, const Value& placeholder = {});
  Value add_x(const Value& xs);
  /// Adds the loop, and gives its results. `outputs` are the next carries and then the ys. Of `like`, the body and the
  /// counts of operands are ignored.
  Values finish(OpKind kind, LoopAttributes like, const Values& outputs) const;

 private:
  Graph& graph_;
  size_t first_;
  Values inits_, carries_, stacks_, xs_;
};

/// Adds a `Cond` whose branches are the nodes that the two functions add.
Values emit_cond(const Value& predicate, const std::function<Values()>& if_true,
                 const std::function<Values()>& if_false);
/// The same for branches whose nodes are there already, from `first` on.
Values emit_cond(const Value& predicate, size_t first, const Values& if_true, const Values& if_false);

/// Adds a node like the application's. `build` adds the nodes of each body, on arguments in the outer graph, and gives
/// its outputs. A loop's begin with its carries.
Values rebuild(const Application& op, const std::function<Values(const Graph& body, const Values& arguments)>& build);

/// Whether a body gets its own copy of this node from outside, in place of an operand, so that it can be folded there.
bool is_copied_into_bodies(const Node& node);

using BodyPass = std::function<Graph(const Graph& body)>;
/// The node with each of its bodies, if it has any, passed through `pass`.
Node with_bodies(Node node, const BodyPass& pass);
/// The same for each node of a graph.
Graph with_bodies(Graph graph, const BodyPass& pass);
bool has_bodies(const Graph& graph);

/// Whether the test holds for a node of the graph, or of a body within it.
bool any_node_within(const Graph& graph, const std::function<bool(const Node&)>& test);

/// Whether running the node could throw or never end, so that it must not run where the graph did not ask for it.
bool may_fault(const Node& node);

}  // namespace cotan
