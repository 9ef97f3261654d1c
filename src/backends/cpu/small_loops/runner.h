// Running a loop's program on all its blocks.
#pragma once

#include "backends/cpu/small_loops/expansion.h"
#include "compiler/backend.h"

namespace cotan::cpu::small_loops {

struct CompiledLoop {
  Program program;
  LoopMemory memory;
  int64_t trajectories;
};

/// `step` is how a plan shows it.
std::unique_ptr<Executable> make_runner(const Node& loop, CompiledLoop compiled, Plan::Step step, int threads);

}  // namespace cotan::cpu::small_loops
