// One step of causal attention over a cache of keys and values, whose live length is an operand. So one program serves
// every length, and a backend that claims the op writes the cache in place and reads only what is live.
//
//   CachedAttention   (cache [B, 2, Hk, capacity, D], q [B, S, H, D], k and v [B, S, Hk, D],
//                      starts and counts i32[B], [cos, sin [B, S, R / 2] | bias [B, S, H, at least the capacity]])
//                     -> the new cache, y [B, S, H, D]
//
// Row b holds starts[b] tokens, and brings counts[b] more. The rest of its S places are padding: they write nothing,
// and their y is zero. So are tokens that would lie outside the cache.
//
//   1. With cos and sin, the first R elements of each head of q and k are rotated.
//   2. Token s writes its key to cache[b, 0, :, starts[b] + s], and its value to cache[b, 1, ...]. The cache may be of
//      another float type, and they are rounded to that.
//   3. It attends to the cache up to its own place. The bias, which excludes a cap, is added to the scores.
//
// What the cache holds past a row's last token, NaN included, reaches no y.
#pragma once

#include "ops/op.h"

namespace cotan {

struct CachedAttentionAttributes {
  double scale;
  std::optional<int64_t> window;  ///< A query sees only keys fewer than this many places back.
  double cap = 0;                 ///< Above 0, a scaled score x becomes cap * tanh(x / cap).
  bool interleaved = false;       ///< How the rotation pairs elements, as in `RotaryOptions`.
};
std::string describe(const CachedAttentionAttributes& attention);

struct CachedAttentionOperands {
  Value cache, q, k, v, starts, counts;
  Value cos, sin;  ///< Both null, or neither.
  Value bias;
};
/// Their places in a node.
enum CachedAttentionOperand : size_t { kCache, kQueries, kKeys, kValues, kStarts, kCounts, kCosines, kSines };
inline constexpr size_t kCacheBias = kCosines;
inline bool has_cache_bias(const Node& node) {
  return node.kind == OpKind::CachedAttention && node.operands.size() == kCacheBias + 1;
}

struct CachedAttentionResults {
  Value cache, y;
};
CachedAttentionResults cached_attention(const CachedAttentionOperands& operands,
                                        const CachedAttentionAttributes& options);

/// Rotates the first R elements of each head of x [B, S, H, D], by cos and sin [B, S, R / 2].
Value rotate_heads(const Value& x, const Value& cos, const Value& sin, bool interleaved);

/// Attention on [B, S, H, D] whose scores are capped, as `CachedAttentionAttributes::cap` says. `options` has a scale,
/// and no bias. With a cap, this holds all the scores at once.
Value capped_attention(const Value& q, const Value& k, const Value& v, AttentionOptions options, double cap);

}  // namespace cotan
