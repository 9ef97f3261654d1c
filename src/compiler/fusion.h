// Choosing which tasks share a step.
#pragma once

#include "compiler/grouping.h"

namespace cotan {

/// Every task is in one group, and the groups depend on each other without cycles. They come in no useful order.
std::vector<Group> fuse(const Graph& graph, const TaskGraph& tasks, const Target& target);

}  // namespace cotan
