// Turning a loop's float arithmetic into multiply-adds.
#pragma once

#include "backends/cpu/small_loops/terms.h"

namespace cotan::cpu::small_loops {

/// Every float sum, difference and product becomes one. A sum takes in a product that nothing else reads.
void contract(LoopTerms& loop);

}  // namespace cotan::cpu::small_loops
