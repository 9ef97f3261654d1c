// Dividing an epilogue between the kernel that it follows, which can add and clamp in registers, and the interpreter.
#pragma once

#include "backends/cpu/fused/fused_kernel.h"

namespace cotan::cpu {

struct EpiloguePlan {
  int bias_access = -1, residual_access = -1;
  float low = Epilogue().low, high = Epilogue().high;
  /// What is left for the interpreter. It has the accesses of the whole epilogue.
  std::optional<FusedKernel> rest;
  /// Whether that runs on each block as the call finishes it, or else on the whole result afterwards.
  bool runs_by_block = true;
};

/// `step` has both a call and a kernel.
EpiloguePlan plan_epilogue(const Step& step, std::span<const Buffer> buffers, int threads);

}  // namespace cotan::cpu
