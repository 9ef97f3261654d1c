// Convolution and its two gradients in f64. The weights are [out_channels, in_channels / groups, kernel...], and dense.
#pragma once

#include "backends/cpu/kernels/convolution.h"
#include "backends/cpu/kernels/f64_blocking.h"
#include "backends/cpu/kernels/window_runs.h"

namespace cotan::cpu {

class F64Convolution {
 public:
  enum class Pass : uint8_t {
    Forward,         // (x, w) to y
    InputGradient,   // (dy, w) to dx
    WeightGradient,  // (x, dy) to dw
  };

  /// The images are dense, and [batch, channels, spatial...] unless `channels_last`.
  F64Convolution(const ConvolutionShape& shape, Pass pass, bool channels_last, int threads);

  size_t scratch_bytes() const;
  void run(const double* first, const double* second, double* result, void* scratch) const;

 private:
  StridedProduct longest_product(bool channels_last) const;
  StridedProduct product_at(int64_t image, const WindowRun& run) const;
  void multiply_pieces(Interval pieces, Interval taps, const F64Operands& operands, double* scratch) const;
  void run_on_images(const double* source, const double* weights, double* result, double* scratch) const;
  void run_on_weights(const double* x, const double* dy, double* dw, double* scratch) const;

  template <class Visit>
  void for_each_weight(const Visit& visit) const;
  int64_t tap_weights() const { return shape_.in_channels / shape_.groups * shape_.out_channels; }
  int64_t weight_doubles() const;

  ConvolutionShape shape_;
  Pass pass_;
  const F64Microkernels* kernels_;
  WindowRuns runs_;
  int64_t x_pixel_, y_pixel_;  // the elements from one to the next
  StridedProduct product_;     // of the longest run, at the start of each array
  F64Blocking blocking_;
  double piece_cycles_;
  int workers_;
  // A task of the weight gradient has a part of the taps and a part of the pixels. Each of the latter has its own sums.
  int64_t tap_parts_ = 1, pixel_parts_ = 1;
};

}  // namespace cotan::cpu
