// What the transforms do with a node that has bodies. A row of the op table has rules for one result alone.
#pragma once

#include "transforms/differentiate.h"
#include "transforms/loops/reach.h"

namespace cotan {

class Simplifier;

/// The results in their simplest form. Those that are not `needed` may be zeros.
Values simplify_bodies(const Application& op, const Flags& needed, Simplifier& simplifier);
/// For each value, whether an output or an update depends on it, even if it is one result of a loop among several.
ValueMap<bool> values_in_demand(const Graph& graph);

/// The cotangent of each operand, from those of the results. Null is zero, and only `active` operands get one.
/// The node is the graph's own, and may gain results, in which it keeps what the backward pass reads.
Values pull_back_bodies(Graph& graph, uint32_t index, const Values& cotangents, const Flags& active);

/// One node that computes both the results and their tangents.
Duals push_through_bodies(const Application& op, const Values& tangents);

/// As `Op::batch`, but a result that depends on no mapped operand may lack the new axis.
Values batch_bodies(const Application& op, const Flags& mapped, int64_t size);

}  // namespace cotan
