// Adding up a value over the steps of a scan, as the cotangent of an invariant needs.
#pragma once

#include <functional>

#include "cotan/graph.h"

namespace cotan {

/// A weight's cotangent is a thin product at each step, and an embedding's a few rows in a table of zeros. Adding those
/// to a running sum would go over the whole weight every time. So the loop stacks their operands instead, and one
/// product or scatter follows it. All other terms are summed in the loop.
class Totals {
 public:
  explicit Totals(bool may_stack) : may_stack_(may_stack) {}

  /// Asks for the total of a value of the body, to which it may add nodes.
  void add(const Value& term) { totals_.push_back(plan(term, 0)); }

  /// The values of the body that the loop must add up, in their accumulator type, and those that it must stack.
  const Values& summed() const { return summed_; }
  const Values& stacked() const { return stacked_; }
  /// The totals, in the order in which they were asked for, from what the loop gave for those two lists.
  Values finish(const Values& sums, const Values& stacks) const;

 private:
  using Total = std::function<Value(const Values& sums, const Values& stacks)>;
  Total plan(const Value& term, int depth);
  Total plan_product(const Value& product);
  Total plan_scatter(const Value& scatter);

  bool may_stack_;
  Values summed_, stacked_;
  std::vector<Total> totals_;
};

}  // namespace cotan
