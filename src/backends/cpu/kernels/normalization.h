// Layer and RMS normalisation of a dense [rows, columns] matrix. gamma and beta have one value per column.
#pragma once

#include <cstddef>
#include <cstdint>

namespace cotan::cpu {

struct NormShape {
  int64_t rows, columns;
  float epsilon;
};

/// Those that are null are not computed.
struct NormGradients {
  float *dx, *dgamma, *dbeta;
};

enum class RowNorm { Layer, Rms };

/// Normalises each row. gamma and beta may be null, and y may be x.
void row_norm(RowNorm kind, const NormShape& shape, const float* x, const float* gamma, const float* beta, float* y,
              int threads);

/// Recomputes the rows' statistics. gamma may be null.
void row_norm_backward(RowNorm kind, const NormShape& shape, const float* dy, const float* x, const float* gamma,
                       const NormGradients& gradients, void* scratch, int threads);

/// For `row_norm_backward`.
size_t norm_scratch_bytes(const NormShape& shape, int threads);

}  // namespace cotan::cpu
