// Which operands of a loop or a cond have to do with which results.
#pragma once

#include "ops/loops.h"

namespace cotan {

using Flags = std::vector<bool>;

enum class Follow {
  Values,
  Derivatives,  ///< Only through floats, and not through `StopGradient`.
};

/// A flag for each input of a node's bodies, and one for each of its results. A carry has the same in both.
struct Reach {
  Flags inputs, results;
};

/// What depends on the flagged operands, after any number of steps. A cond's predicate does not count.
Reach reach_from(const Node& node, const Flags& operands, Follow follow);
/// What the flagged results depend on, after any number of steps.
Reach reach_to(const Node& node, const Flags& results, Follow follow);

/// For any node, the operands that the flagged results depend on. That is all of them, unless it has bodies.
Flags operands_reaching(const Node& node, const Flags& results, Follow follow);

/// The values of a body that depend on its flagged inputs. A loop within it counts as one op.
ValueMap<bool> values_reached(const Graph& body, const Flags& inputs, Follow follow);

/// The operand of a loop that a value of its body is one place of, perhaps reshaped, or null.
Value xs_behind(const Application& loop, ValueId id);

/// For each value, whether it is not null.
Flags flags_of(const Values& values);
Flags flags_of_results(const ValueMap<bool>& flags, const Graph& graph, uint32_t node);
bool has_any(const Flags& flags);

}  // namespace cotan
