// Weighted sums of rows that are picked from a table, as in sampling a channels-last image, or a bag of embeddings.
#pragma once

#include <cstdint>

namespace cotan::cpu {

/// result[i, :] = the sum over k of weights[i, k] * table[rows[i, k], :]. All are dense.
struct WeightedRows {
  int64_t sums, terms, columns;
  const float* table;
  const int32_t* rows;
  const float* weights;
  float* result;
};

void sum_weighted_rows(const WeightedRows& problem, int threads);

}  // namespace cotan::cpu
