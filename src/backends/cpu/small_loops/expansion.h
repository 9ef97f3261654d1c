// From a loop to the terms of one trajectory.
#pragma once

#include "backends/cpu/small_loops/terms.h"
#include "backends/cpu/small_loops/trajectories.h"
#include "ops/loops.h"

namespace cotan::cpu::small_loops {

/// A result that is a sum over the trajectories, such as the gradient of a parameter that they share.
struct SummedResult {
  size_t result;
  int64_t first_sum;  ///< Where its elements begin among a frame's sums.
};

/// The memory that a loop's accesses refer to, beside its operands and its results.
struct LoopMemory {
  Tensors constants;
  std::vector<SummedResult> summed;
  int64_t sum_count = 0;
};

struct Expansion {
  LoopTerms loop;
  LoopMemory memory;
};

/// `body` stands for the loop's own, and `can_expand` holds for its nodes. It may throw `Unsuitable`.
Expansion expand_loop(const Node& loop, const Graph& body, const Trajectories& trajectories);

}  // namespace cotan::cpu::small_loops
