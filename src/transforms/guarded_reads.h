// The mark of a graph that will outlive its call, and so has no signature to hold it to the inputs that were read.
#pragma once

#include <set>

#include "cotan/graph.h"

namespace cotan {

/// An annotation: what the host computes from the call's inputs gets a guard too.
struct GuardedReads {
  std::set<ValueId> values;  ///< Those that have one.
};

}  // namespace cotan
