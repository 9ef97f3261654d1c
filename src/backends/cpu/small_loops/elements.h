// What the primitives do to the elements of one trajectory's values.
#pragma once

#include "backends/cpu/small_loops/terms.h"
#include "backends/cpu/small_loops/trajectories.h"
#include "compiler/view.h"

namespace cotan::cpu::small_loops {

/// So many terms compile in a few tens of milliseconds, and an instruction can number their entries in the tables.
inline constexpr int64_t kMostTerms = 30000;

/// One trajectory's part of a value. What lies in memory becomes terms only when it is read, so it may be large.
struct Elements {
  DType dtype;
  View view;  ///< Of `terms`, or of the tensor of `stored`.
  TermIds terms;
  std::optional<Access> stored;
  Tensor known;  ///< What is stored, if that is a constant.

  const Shape& shape() const { return view.shape; }
};

/// Their terms in row-major order.
TermIds read(const Elements& elements, Terms& terms);
/// Where those that are stored lie, in the same order.
std::vector<Access> accesses_of(const Elements& elements);

/// Whether `expand_node` has a rule for it.
bool can_expand(OpKind kind);

/// A node that has operands, or is a fill or an iota.
struct Occurrence {
  const Node& node;
  Shape shape;  ///< Of one trajectory's result.
  std::vector<const Elements*> operands;
  int64_t trajectories;
  LaneAxis lanes;   ///< Of the result.
  bool sums_lanes;  ///< Its last operand has lanes, and its result has none.
};

/// The checks of its indices are added to `checks`.
Elements expand_node(const Occurrence& occurrence, Terms& terms, TermIds& checks);

}  // namespace cotan::cpu::small_loops
