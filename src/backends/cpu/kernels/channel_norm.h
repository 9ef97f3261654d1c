// Batch and group norm of channels-last images, together with the activation that follows. A batch norm is a group
// norm of one sample, which has all the pixels and a group for each channel.
//
// Each pass reads a sample twice: once for sums down its columns, and once to apply the factors that those give. The
// backward pass normalises x again from the forward one's factors, so the activation's input is never in memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "backends/cpu/function_ref.h"
#include "backends/cpu/kernels/normalization.h"
#include "backends/cpu/platform.h"

namespace cotan::cpu {

enum class NormActivation { None, Relu, Silu, Gelu };

/// Whether its derivative costs more to compute twice than to store.
constexpr bool is_costly(NormActivation activation) { return activation >= NormActivation::Silu; }

/// x is dense [samples, pixels, channels], and not empty.
struct ChannelNormShape {
  int64_t samples, pixels, channels, groups;
  float epsilon;
  NormActivation activation = NormActivation::None;
};

/// Those that are null are not computed, but for the factors.
struct ChannelNormResults {
  float* y;
  float *mean, *variance;  ///< [samples, groups]. The variance is the population's.
  float* factors;
};

class ChannelNorm {
 public:
  ChannelNorm(const ChannelNormShape& shape, int threads);

  /// It depends on the sizes alone.
  int64_t factor_floats() const;
  size_t scratch_bytes() const;

  /// y may be x.
  void run(const float* x, const float* gamma, const float* beta, const ChannelNormResults& results,
           void* scratch) const;
  /// dy is the gradient of the activation's result. dx may be dy, and also x unless the activation is costly.
  void run_backward(const float* x, const float* dy, const float* factors, const NormGradients& gradients,
                    void* scratch) const;

 private:
  /// Some rows of one sample.
  struct Part {
    int64_t sample, index, offset, rows;
  };
  using PartBody = FunctionRef<void(const Part&)>;

  int64_t rows_of(int64_t index) const { return std::min(part_rows_, rows_ - index * part_rows_); }
  Part part_at(int64_t sample, int64_t index) const;
  float* sums_of(void* scratch, int64_t sample, int64_t index) const;
  void in_three_phases(PartBody add_up, FunctionRef<void(int64_t sample)> settle, PartBody apply) const;
  template <class Body>
  void for_each_column(int64_t group, const Body& body) const;
  void settle_factors(int64_t sample, const float* x, const float* gamma, const float* beta,
                      const ChannelNormResults& results, void* scratch) const;
  void settle_gradients(int64_t sample, const float* factors, void* scratch) const;

  ChannelNormShape shape_;
  Isa isa_;
  int64_t rows_, columns_;  // a sample as a matrix, with several pixels in a row if they have few channels
  int64_t pitch_;           // between two lists of a value for each column
  int threads_;
  bool takes_whole_samples_;
  int64_t part_rows_ = 0, parts_ = 0;  // of a sample, whose last part may be shorter
};

}  // namespace cotan::cpu
