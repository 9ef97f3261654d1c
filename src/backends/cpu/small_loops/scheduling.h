// Putting terms in an order that makes long runs, and keeps the core from waiting for results.
#pragma once

#include "backends/cpu/small_loops/terms.h"

namespace cotan::cpu::small_loops {

/// Cuts these terms, which ascend, into runs. Whatever else they read is there already.
std::vector<TermIds> schedule(const Terms& terms, const TermIds& ids, bool has_lanes);

}  // namespace cotan::cpu::small_loops
