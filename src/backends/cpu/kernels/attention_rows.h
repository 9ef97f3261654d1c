// The work that attention does on a group of rows of scores, between its matrix products.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/attention.h"

namespace cotan::cpu {

/// A matrix in memory.
template <class T>
struct Strided {
  T* data;
  int64_t row_stride, column_stride = 1;

  Strided from_row(int64_t row) const { return {data + row * row_stride, row_stride, column_stride}; }
  Strided<const float> transposed() const { return {data, column_stride, row_stride}; }
  Strided<const float> readable() const { return {data, row_stride, column_stride}; }
};

[[gnu::always_inline]] inline void prefetch_row(Strided<const float> matrix, int64_t row, int64_t columns) {
  for (int64_t column = 0; column < columns; column += kCacheLineBytes / sizeof(float))
    __builtin_prefetch(matrix.from_row(row).data + column, 0, 2);
}

/// Keys and values that will be packed next. They are short rows far apart, which the hardware prefetcher does not
/// follow, so one of each is fetched with each row of scores.
struct Upcoming {
  Strided<const float> k, v;
  int64_t rows = 0;

  Upcoming from_row(int64_t row) const {
    return row < rows ? Upcoming{k.from_row(row), v.from_row(row), rows - row} : Upcoming{};
  }
};

/// The products of some consecutive queries with some consecutive keys, and what turns them into scores.
struct ScoreGroup {
  Strided<float> products;  ///< Rows are padded to whole vectors.
  int64_t queries, keys;
  int64_t diagonal;  ///< The key that is level with the first query, which may be outside the group.
  const bool* mask;
  const float* bias;
  const uint32_t* dropout_key;
  uint32_t first_index;  ///< In [batch, heads, queries, keys], for the dropout hash.
  Upcoming upcoming;
};

/// For each query, a softmax over the keys seen so far.
struct RunningSoftmaxes {
  float *maxima, *sums;
};

struct GroupGradients {
  Strided<const float> y, dy;
  const float *shift, *log_sum;
  float* dweights;       ///< Laid out as the products are.
  Strided<float> dbias;  ///< May be null. Its column stride is 0 or 1.
};

struct AttentionRowKernels {
  /// Replaces the products by their weights under the updated maxima. Moves `y` to those too, unless it is null.
  void (*forward)(const AttentionShape& shape, const ScoreGroup& group, RunningSoftmaxes softmaxes, Strided<float> y);
  /// Divides each row of `y` by its sum, unless that is zero.
  void (*normalize)(Strided<float> y, int64_t rows, int64_t columns, const float* sums);
  /// Replaces the products by the weights that the forward pass used, and the weights' gradients by the products'. Adds
  /// the scores' gradients to dbias.
  void (*backward)(const AttentionShape& shape, const ScoreGroup& group, const GroupGradients& gradients);
};

/// The most queries in a group.
inline constexpr int64_t kMostGroupQueries = 48;

const AttentionRowKernels& attention_row_kernels(Isa isa);

}  // namespace cotan::cpu
