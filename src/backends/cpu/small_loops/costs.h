// Estimates of the cycles that a loop takes, as a program and on the driver. They were timed on Zen 3.
#pragma once

#include "backends/cpu/small_loops/program.h"
#include "backends/cpu/small_loops/trajectories.h"

namespace cotan::cpu::small_loops {

/// For one block, if no instruction waits for another.
double cycles_of(const Phase& phase);
/// The same for a step, with its share of a stretch.
double cycles_of_step(const Program& program);

/// From the operands of one lane to its result, without the way through memory.
double latency_of(const Operation& operation);
/// Plays through some steps of one lane, which also wait for results. A stretch's other phases are left out.
double cycles_with_waiting(const Program& program);

/// For a step that is not yet compiled, from the sizes of its values. It is usually less than `cycles_of_step`.
double least_cycles_of(const Graph& body, const Trajectories& trajectories);

/// For one step with all its trajectories. It errs on the low side.
double cycles_on_driver(const Graph& body, int threads);

}  // namespace cotan::cpu::small_loops
