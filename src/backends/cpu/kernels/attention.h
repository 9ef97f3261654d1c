// Scaled dot-product attention and its gradients, tile by tile, in memory linear in the sequence lengths.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "backends/cpu/platform.h"

namespace cotan::cpu {

/// Of a [batch, position, head, depth] operand, whose last axis is contiguous.
struct SequenceStrides {
  int64_t batch, position, head;
};

/// Of a [batch, head, query, key] operand. A stride of 0 broadcasts.
struct ScoreStrides {
  int64_t batch, head, query, key;
};

struct AttentionShape {
  int64_t batch, heads, key_heads, queries, keys, depth, value_depth;
  SequenceStrides q, k, v;
  SequenceStrides dy;  // for the backward pass
  ScoreStrides mask, bias;
  float scale;
  /// Query i sees the keys from i + offset - left to i + offset + right.
  int64_t offset = 0;
  std::optional<int64_t> left, right;
  /// A probability is kept, and multiplied by the scale, if the hash of its index is at least the threshold.
  uint32_t dropout_threshold = 0;
  float dropout_scale = 1;
};

struct AttentionOperands {
  const float *q, *k, *v;
  const bool* mask = nullptr;
  const float* bias = nullptr;
  const uint32_t* dropout_key = nullptr;  // two words; null for no dropout
};

/// y is dense [batch, queries, heads, value_depth]. shift and log_sum are [batch, heads, queries], and a score s has
/// the probability exp((s - shift) - log_sum). All three are zero for a query that sees no key.
class Attention {
 public:
  Attention(const AttentionShape& shape, int threads);
  size_t scratch_bytes() const;
  /// shift and log_sum may be null.
  void run(const AttentionOperands& operands, float* y, float* shift, float* log_sum, void* scratch) const;

 private:
  AttentionShape shape_;
  int threads_;
  Isa isa_;
};

/// dq, dk and dv are dense [batch, position, head, depth]. dbias is null unless it was planned for.
struct AttentionGradients {
  float *dq, *dk, *dv, *dbias;
};

class AttentionBackward {
 public:
  /// `dbias` gives the strides of a dense gradient of the bias, which is summed along the axes where they are 0.
  AttentionBackward(const AttentionShape& shape, const std::optional<ScoreStrides>& dbias, int threads);
  size_t scratch_bytes() const;
  /// y, shift and log_sum are the forward pass's results.
  void run(const AttentionOperands& operands, const float* y, const float* shift, const float* log_sum, const float* dy,
           const AttentionGradients& gradients, void* scratch) const;

 private:
  AttentionShape shape_;
  int threads_;
  Isa isa_;
  ScoreStrides dbias_;
  /// A task takes the batch entries and key heads that add to the same dbias, and one part of their keys.
  int64_t batch_tasks_, head_tasks_, key_parts_;
};

}  // namespace cotan::cpu
