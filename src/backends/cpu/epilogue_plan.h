// Dividing an epilogue between the kernel that it follows, which can add and clamp in registers, an activation's own
// loop, and the interpreter.
#pragma once

#include "backends/cpu/fused/fused_kernel.h"
#include "backends/cpu/kernels/activation_rows.h"

namespace cotan::cpu {

struct EpiloguePlan {
  int bias_access = -1, residual_access = -1;
  float low = Epilogue().low, high = Epilogue().high;
  /// Follows on each block as the call finishes it.
  RowActivation activation;
  /// Of the call's result.
  int64_t columns = 0, pitch = 0;
  /// If set, the call writes straight to where this access would have copied its result.
  int destination_access = -1;
  /// What is left for the interpreter. It has the accesses of the whole epilogue.
  std::optional<FusedKernel> rest;
  /// Whether that runs on each block as the call finishes it, or else on the whole result afterwards.
  bool runs_by_block = true;
};

/// `step` has both a call and a kernel. `writes_pitched` is its lowering's.
EpiloguePlan plan_epilogue(const Step& step, std::span<const Buffer> buffers, bool writes_pitched, int threads);

}  // namespace cotan::cpu
