// Which terms of one trajectory need not wait for their own step.
#pragma once

#include "backends/cpu/small_loops/terms.h"

namespace cotan::cpu::small_loops {

/// The terms that vary by step, each part in ascending order.
struct StepParts {
  TermIds before;         ///< They depend on no carry, as what a gradient computes again.
  TermIds within;         ///< They lead from the carries to the next ones.
  TermIds after;          ///< Only ys depend on them.
  size_t lane_bytes = 0;  ///< Of the widest register that a step touches. Terms on narrower ones are `within`.
};

StepParts split_step(const LoopTerms& loop, const TermIds& varying);

}  // namespace cotan::cpu::small_loops
