// Giving every buffer a place, from the steps between which it lives.
#pragma once

#include "compiler/tasks.h"

namespace cotan {

/// Sets the places of the schedule's arena buffers, and the arena's size. An update's value is written straight to its
/// parameter if nothing reads the old value afterwards. Otherwise a step that is added at the end copies it there.
void plan_memory(const Graph& graph, const Target& target, std::span<const PendingUpdate> updates,
                 ScheduledGraph& schedule);

}  // namespace cotan
