// From a loop's terms to its program.
#pragma once

#include "backends/cpu/small_loops/terms.h"

namespace cotan::cpu::small_loops {

/// It throws `Unsuitable` if the registers are too many.
Program assemble(LoopTerms loop, bool has_lanes);

}  // namespace cotan::cpu::small_loops
