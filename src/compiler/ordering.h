// Putting steps in an order that needs little memory.
#pragma once

#include "compiler/tasks.h"

namespace cotan {

/// What ordering needs to know about a step.
struct StepNeeds {
  std::vector<BufferId> reads, writes;
  std::vector<int> dependencies;  ///< Steps that must come first, without repeats.
  TaskId position = 0;            ///< Where the graph has it.
  bool checks_indices = false;    ///< Whether a bad feed can make it throw.
};

/// The steps' indices in the order to run them. That is the graph's own order, with two exceptions. A step that takes
/// no more memory than it frees, as applying a gradient does, runs as soon as it can. And a parameter's new value
/// waits, if it can, for every reader of the old one and every check of indices, so that it is written in place and a
/// run that throws has changed nothing.
std::vector<int> order_steps(const std::vector<StepNeeds>& steps, const TaskGraph& graph);

}  // namespace cotan
