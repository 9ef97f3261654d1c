// Drawing a token from logits. The settings are operands, so that one program serves them all.
//
//   Sample   (logits [B, V], settings f32[B, kSampleSettings]) -> tokens i32[B]
//
// With a temperature of 0 the token is the first of the likeliest. Otherwise each has the weight
// exp((logit - largest) / temperature), and these limits take weights away, in this order. Equal logits share their
// fate.
//
//   top_k   keeps those with fewer than so many likelier ones; 0 keeps all
//   top_p   keeps those whose likelier ones hold less than this share of what is left; 1 keeps all
//   min_p   keeps those whose weight is at least this; 0 keeps all
//
// The likeliest always stay. The token is the first, in the vocabulary's order, at which the running sum of the weights
// passes `draw`, in [0, 1), times their total. A row with a NaN, or whose largest logit is not finite, gives -1.
#pragma once

#include "ops/op.h"

namespace cotan {

/// The columns of `settings`.
enum SampleSetting : int64_t { kTemperature, kTopK, kTopP, kMinP, kDraw, kSampleSettings };

Value sample(const Value& logits, const Value& settings);

}  // namespace cotan
