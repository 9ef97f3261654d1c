// The parts that the standard's attention ops share with ONNX Runtime's.
#pragma once

#include "formats/onnx/import/call.h"

namespace cotan::onnx {

/// [B, S, H * D] as [B, H, S, D], and back.
Value split_heads(const Call& op, const Value& x, int64_t heads);
Value merge_heads(const Value& x);

/// Attention's scores after each step, and its result.
struct AttentionSteps {
  Value scaled, biased, capped, probabilities, y;
};
/// Attention on [B, H, S, D] in small ops, for what the fused op cannot do. With a `softcap`, the biased scores go
/// through tanh; hidden keys stay hidden. Of the options, the window and dropout are not read.
AttentionSteps attend_in_steps(const Value& q, const Value& k, const Value& v, const AttentionOptions& options,
                               double softcap);

/// Rotates the front of each head of [B, H, S, D], as far as `cos` and `sin`, [B or 1, S, pairs], reach.
Value rotate_heads(const Call& op, const Value& x, const Value& cos, const Value& sin, bool interleaved);

}  // namespace cotan::onnx
