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

/// The values of a body that depend on its flagged inputs. A loop within it counts as one op.
ValueMap<bool> values_reached(const Graph& body, const Flags& inputs, Follow follow);

/// For each value, whether it is not null.
Flags flags_of(const Values& values);
bool has_any(const Flags& flags);

}  // namespace cotan
