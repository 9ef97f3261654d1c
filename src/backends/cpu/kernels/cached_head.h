// The vector code of attention over a cache, which works on one key head of one row at a time.
//
// Few queries are bound by reading the cache, and many by arithmetic. So there are two kernels:
//
//   streaming   The lanes run along the depth. Keys and values are read where they lie, and widened in registers.
//   panels      The lanes run across the queries. Keys and values are widened a tile at a time, and broadcast.
#pragma once

#include "backends/cpu/kernels/cached_attention.h"
#include "backends/cpu/kernels/window.h"

namespace cotan::cpu {

/// A softmax over the keys seen so far.
struct RunningSoftmax {
  float maximum, sum;
};

/// The most keys that either kernel takes between two updates of its softmaxes.
inline constexpr int64_t kMostTileKeys = 96;

/// The floats from one head to the next in scratch memory: an odd number of cache lines, so that a column of a tile
/// falls into all the sets of L1. A head's padding is zero.
constexpr int64_t head_pitch(int64_t depth) {
  constexpr int64_t kLineFloats = kCacheLineBytes / sizeof(float);
  return (ceil_div(depth, kLineFloats) | 1) * kLineFloats;
}

struct CachedHead {
  const CachedAttentionShape& shape;
  const void *keys, *values;  ///< [capacity, depth]
  float* tiles;               ///< Scratch memory for 2 * kMostTileKeys heads.
};

/// The query heads of one token that share a key head. They are rotated and scaled.
struct QueryGroup {
  const float* q;             ///< [group, pitch]
  float* sums;                ///< [group, pitch]: gets the weighted sums of values.
  RunningSoftmax* softmaxes;  ///< [group]: gets what the weights are relative to, and their sum.
  const float* bias;          ///< [group, bias_pitch], or null.
};

/// Rotated and scaled queries, a column for each, in panels as wide as `Microkernels::panel_columns`.
struct QueryPanels {
  int64_t count;
  const float* q;            ///< [count, pitch, columns]
  const int32_t* positions;  ///< [count, columns], never falling.
  float* y;                  ///< [count, pitch, columns]
  float* softmaxes;          ///< Scratch memory of [count, 2, columns].
};

struct StreamingKernels {
  /// Writes a head, rotated and times `factor`, and its padding. It may spill two vectors past that.
  void (*rotate)(const CachedAttentionShape& shape, const float* x, const float* cos, const float* sin, float factor,
                 float* to);
  /// Rounds a head to the cache's type.
  void (*store_head)(const float* x, int64_t depth, void* slot);
  void (*attend)(const CachedHead& head, Interval keys, const QueryGroup& queries);
  /// y = factor * x, or y += factor * x.
  void (*scale)(const float* x, int64_t depth, float factor, bool adds, float* y);
};
const StreamingKernels& streaming_kernels(Isa isa, DType cache_type);

void attend_in_panels(Isa isa, const CachedHead& head, const QueryPanels& queries);

}  // namespace cotan::cpu
