// Loops and branches that stay in the graph, so that compiling takes as long for a million steps as for ten.
//
// Each function that is passed here is called once, at once. It may use any `Value` of the graph, and declare
// parameters. What it makes from its arguments means nothing after it has returned.
#pragma once

#include <functional>
#include <utility>

#include "cotan/graph.h"

namespace COTAN_PUBLIC cotan {

struct ScanOptions {
  std::optional<int64_t> length;  ///< The count of steps. It is needed only without `xs`.
  bool reverse = false;           ///< Goes from the last place to the first. Each `y` still lies where its `x` does.
  /// Above 0, a gradient keeps the carry only once in so many steps, and computes the others again.
  int64_t checkpoint_every = 0;
};

/// From the carry and one place of `xs` to the next carry and a `y`. Each is a `Value` or `Values`.
template <class Carry, class Slice>
using ScanStep = std::function<std::pair<Carry, Slice>(const Carry& carry, const Slice& x)>;

/// Calls `step` for each place along the first axis of `xs`. Gives the last carry, and the `y`s stacked along a new
/// first axis. A carry keeps its type. `xs` and `y` may be absent: a null `Value`, or no `Values`.
std::pair<Values, Values> scan(const ScanStep<Values, Values>& step, const Values& init, const Values& xs,
                               const ScanOptions& options = {});
std::pair<Values, Value> scan(const ScanStep<Values, Value>& step, const Values& init, const Value& xs,
                              const ScanOptions& options = {});
std::pair<Value, Values> scan(const ScanStep<Value, Values>& step, const Value& init, const Values& xs,
                              const ScanOptions& options = {});
std::pair<Value, Value> scan(const ScanStep<Value, Value>& step, const Value& init, const Value& xs,
                             const ScanOptions& options = {});

struct WhileOptions {
  /// The loop ends after so many steps, even if its condition still holds. A gradient needs this bound.
  std::optional<int64_t> max_steps;
  int64_t checkpoint_every = 0;  ///< As for `scan`.
};

/// Replaces the carry by `body(carry)` while `condition(carry)`, a bool of one element, holds. Gives the last carry.
Values while_loop(const std::function<Value(const Values&)>& condition,
                  const std::function<Values(const Values&)>& body, const Values& init,
                  const WhileOptions& options = {});
Value while_loop(const std::function<Value(const Value&)>& condition, const std::function<Value(const Value&)>& body,
                 const Value& init, const WhileOptions& options = {});

/// Runs only the branch that `predicate`, a bool of one element, picks. Both must give the same types.
Values cond(const Value& predicate, const std::function<Values()>& if_true, const std::function<Values()>& if_false);
Value cond(const Value& predicate, const std::function<Value()>& if_true, const std::function<Value()>& if_false);
/// The same, for branches that take `operands`.
template <class IfTrue, class IfFalse, class... Operands>
  requires(sizeof...(Operands) > 0)
auto cond(const Value& predicate, const IfTrue& if_true, const IfFalse& if_false, const Operands&... operands) {
  return cond(predicate, [&] { return if_true(operands...); }, [&] { return if_false(operands...); });
}

}  // namespace cotan
