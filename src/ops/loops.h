// The ops whose bodies are graphs.
//
//   Scan    (carries..., xs..., invariants...) -> carries..., ys...
//           Its body takes the carries, one place of each of the xs, and the invariants. It gives the next carries,
//           and one place of each of the ys. The xs and ys have the steps on their first axis.
//   While   (carries..., invariants...) -> carries...
//           The same without xs and ys. The first carry is a bool scalar, and a step is taken while it is true. So the
//           condition is computed before the loop, and again at the end of the body.
//   Cond    (predicate, operands...) -> results...
//           The predicate is a bool scalar. Both branches take all the operands, and give the results.
//
// A body has inputs and outputs, which go by position. It has no parameters and no updates.
#pragma once

#include "ops/op.h"

namespace cotan {

using Body = std::shared_ptr<const Graph>;

/// Of `Scan` and `While`.
struct LoopAttributes {
  Body body;
  size_t carries = 0, xs = 0;     ///< How many operands are such.
  std::optional<int64_t> length;  ///< A scan's steps, or the most that a `While` takes.
  bool reverse = false;
  bool recomputes = false;  ///< Its gradient keeps only the carries of each step, and computes the rest again.

  size_t first_invariant() const { return carries + xs; }
};
struct CondAttributes {
  Body if_true, if_false;
};
/// These hold a hash of each body's structure, so equal loops are described alike.
std::string describe(const LoopAttributes& loop);
std::string describe(const CondAttributes& branches);

inline bool has_bodies(const Node& node) {
  return node.kind == OpKind::Scan || node.kind == OpKind::While || node.kind == OpKind::Cond;
}
/// A loop's body, a cond's two with the true one first, and none for any other node.
std::vector<Body> bodies_of(const Node& node);
/// Equal for two bodies that compute the same in the same way, in any process. Names do not count.
std::string hash_of_body(const Graph& body);
/// The plain evaluation of a node that has bodies.
Tensors evaluate_bodies(const Node& node, const Tensors& operands);

// A loop's body is built in the loop's own graph, on placeholders for its carries and xs, and is then copied out.
// A branch needs none. A placeholder is an `Input` node that the graph does not list. It and its readers end up dead.

Value add_placeholder(Graph& graph, const TensorType& type);
bool is_placeholder(const Node& node);
/// For a placeholder that is met outside its loop.
[[noreturn]] void fail_for_escape();
/// Whether a value may differ from step to step of a loop that is being built.
bool depends_on_placeholder(const Value& value);

/// What `known_value` throws for such a value. It passes through `scan` and `while_loop`, which leave only dead nodes
/// behind, so the caller may unroll the loop instead.
class VariesByStep : public Error {
 public:
  explicit VariesByStep(const Value& wanted);
};

}  // namespace cotan
