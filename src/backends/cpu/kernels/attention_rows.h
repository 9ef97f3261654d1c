// The work that attention does on one row of a tile of scores, between its matrix products.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/attention.h"

namespace cotan::cpu {

/// One query's products with `count` consecutive keys, and what turns them into scores. Rows are padded by a vector.
struct ScoreRow {
  float* products;
  int64_t count;
  const bool* mask;
  const float* bias;
  const uint32_t* dropout_key;
  uint32_t first_index;  // in [batch, heads, queries, keys], for the dropout hash
};

/// A softmax over the keys seen so far.
struct RunningSoftmax {
  float maximum, sum;
};

struct AttentionRowKernels {
  /// Replaces the products by their weights under the updated maximum. Returns the factor that moves earlier weights to
  /// it.
  float (*forward)(const AttentionShape& shape, const ScoreRow& row, RunningSoftmax& softmax);
  /// Replaces the products by the weights that the forward pass used, and the weights' gradients by the products'.
  /// `mean` is dy . y. Adds the scores' gradients to `dbias`, whose stride is 0 or 1, unless it is null.
  void (*backward)(const AttentionShape& shape, const ScoreRow& row, float shift, float log_sum, float mean,
                   float* gradients, float* dbias, int64_t dbias_stride);
  void (*scale)(float* x, int64_t count, float factor);
  float (*dot)(const float* a, const float* b, int64_t count);
};

const AttentionRowKernels& attention_row_kernels(Isa isa);

}  // namespace cotan::cpu
