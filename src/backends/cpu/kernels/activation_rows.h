// Activations as loops of their own, for the blocks that a product or a convolution has just finished.
#pragma once

#include <cstdint>
#include <limits>

#include "backends/cpu/platform.h"

namespace cotan {
enum class Activation;
}

namespace cotan::cpu {

/// A rectangle of a matrix, whose rows are `pitch` floats apart.
struct FloatRows {
  float* data;
  int64_t rows, columns, pitch;
};

/// Rewrites rows in place, with the functions that fused kernels have, and so the same bits.
class RowActivation {
 public:
  /// Does nothing, and is false.
  RowActivation() = default;
  /// Is false if the kind has no loop.
  RowActivation(Activation kind, double alpha, double beta);

  explicit operator bool() const { return loop_ != nullptr; }
  void operator()(const FloatRows& rows) const {
    if (loop_) loop_(rows, alpha_, beta_);
  }

 private:
  void (*loop_)(const FloatRows& rows, float alpha, float beta) = nullptr;
  float alpha_ = 0, beta_ = 0;
};

/// A clamp, which kernels apply in registers, and then an activation. By default neither does anything.
struct Nonlinearity {
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();
  RowActivation activation;
};

/// sums[j] += the sum of column j.
void add_column_sums(Isa isa, const FloatRows& rows, float* sums);

}  // namespace cotan::cpu
