// Estimates of the cycles that a loop takes, as a program and on the driver. They were timed on Zen 3.
#pragma once

#include "backends/cpu/small_loops/program.h"
#include "backends/cpu/small_loops/trajectories.h"

namespace cotan::cpu::small_loops {

/// For one block.
double cycles_of(const Phase& phase, bool has_lanes);

/// The same for a step that is not yet compiled, from the sizes of its values. It is usually less.
double least_cycles_of(const Graph& body, const Trajectories& trajectories);

/// For one step with all its trajectories. It errs on the low side.
double cycles_on_driver(const Graph& body, int threads);

}  // namespace cotan::cpu::small_loops
