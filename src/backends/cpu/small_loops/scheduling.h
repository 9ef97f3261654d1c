// Putting terms in an order that makes long runs, and keeps the core from waiting for results.
#pragma once

#include "backends/cpu/small_loops/terms.h"

namespace cotan::cpu::small_loops {

/// Cuts these terms, which ascend, into runs. Whatever else they read is there already.
std::vector<TermIds> schedule(const Terms& terms, const TermIds& ids, bool has_lanes);

/// The same for one lane of a short step, with each term right behind the operand that it waits for longest.
std::vector<TermIds> schedule_in_chains(const LoopTerms& loop, const TermIds& ids);

}  // namespace cotan::cpu::small_loops
