// The parts that the standard's attention ops share with ONNX Runtime's.
#pragma once

#include "formats/onnx/import/call.h"

namespace cotan::onnx {

/// [B, S, H * D] as [B, H, S, D], and back.
Value split_heads(const Call& op, const Value& x, int64_t heads);
Value merge_heads(const Value& x);

/// The attribute "scale" of ONNX Runtime's ops, in which 0 is the default.
std::optional<double> stated_scale(const Call& op);

/// What the fused op cannot do to the scores.
struct ScoreOptions {
  double softcap = 0;  ///< If positive, the scores go through tanh before they are biased.
  Value sinks;         ///< For each head, the score of one more key, whose value is zero.
};
/// Attention's scores after each step, and its result.
struct AttentionSteps {
  Value scaled, capped, biased, probabilities, y;
};
/// Attention on [B, H, S, D] in small ops. Of the options, only the scale, the mask and the bias are read.
AttentionSteps attend_in_steps(const Value& q, const Value& k, const Value& v, const AttentionOptions& options,
                               const ScoreOptions& scoring);

/// Rotates the front of each head of [B, H, S, D], as far as `cos` and `sin`, [B or 1, S, pairs], reach.
Value rotate_heads(const Call& op, const Value& x, const Value& cos, const Value& sin, bool interleaved);

}  // namespace cotan::onnx
