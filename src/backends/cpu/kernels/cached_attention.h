// A step of causal attention over a cache of keys and values, as ops/cached_attention.h defines it.
#pragma once

#include "backends/cpu/kernels/attention.h"
#include "cotan/dtype.h"

namespace cotan::cpu {

struct CachedAttentionShape {
  int64_t rows, places, heads, key_heads, depth, capacity;
  DType cache_type;  ///< F32, F16 or BF16.
  SequenceStrides q, k, v;
  int64_t rotated_pairs;  ///< 0 without a rotation.
  bool interleaved;
  float scale, cap;
  int64_t window;          ///< From 1 to the capacity.
  int64_t bias_pitch = 0;  ///< From one head's bias to the next.

  /// The query heads that share a key head.
  int64_t group() const { return heads / key_heads; }
};

/// All but q, k and v are dense. Any starts and counts are safe.
struct CachedAttentionTensors {
  const void* cache;
  const float *q, *k, *v;
  const int32_t *starts, *counts;
  const float *cos, *sin;
  void* new_cache;  ///< If this is `cache`, only the slots of the new tokens are written, and only live ones read.
  float* y;
  const float* bias = nullptr;
};

class CachedAttention {
 public:
  CachedAttention(const CachedAttentionShape& shape, int threads);
  size_t scratch_bytes() const;
  void run(const CachedAttentionTensors& tensors, void* scratch) const;

 private:
  CachedAttentionShape shape_;
  int threads_;
  Isa isa_;
};

}  // namespace cotan::cpu
