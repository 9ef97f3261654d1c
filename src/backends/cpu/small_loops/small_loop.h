// Running a loop over small values as one flat program (program.h).
//
//   body ─► primitives ─► trajectories ─► terms ─► multiply-adds ─► runs ─► registers
#pragma once

#include "compiler/backend.h"

namespace cotan::cpu {

/// As `TakesLoops::compile_loop`. Null if the body has no such form, or if the driver would be quicker.
std::unique_ptr<Executable> compile_small_loop(const Graph& graph, const Node& loop, int threads);

}  // namespace cotan::cpu
