// A decoder's step for many rows and tokens, as a batch of its step for one.
#pragma once

#include "transforms/decoder/token_step.h"

namespace cotan::decoder {

/// As for `CachedAttention`. The tokens are i32[B, S], and `totals` is i32[B], or null for a step without `kTotal`.
struct SpreadOperands {
  Value tokens, starts, counts, totals;
  Values caches;
};

/// Gives the first output of a step of one row for the last token of each row, [B, ...] as a matrix, and then the new
/// caches. Tokens meet only in attention, so padding changes nothing, not even the scale of a dynamic quantization.
Values spread(const TokenStep& step, const SpreadOperands& operands);

}  // namespace cotan::decoder
