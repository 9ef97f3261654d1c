// From a loop's terms to its program.
#pragma once

#include "backends/cpu/small_loops/terms.h"

namespace cotan::cpu::small_loops {

/// A `While` has no known `steps`. It throws `Unsuitable` if the registers are too many.
Program assemble(LoopTerms loop, int64_t trajectories, std::optional<int64_t> steps);

}  // namespace cotan::cpu::small_loops
