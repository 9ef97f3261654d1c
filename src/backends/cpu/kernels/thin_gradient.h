// The weights' gradient of a layer with a thin side: a first layer's few taps, or a bottleneck's few channels.
//
// Each float of the wide image then meets so few others that packing it would cost as much as multiplying it. So both
// images are read where they lie, a few lines of pixels at a time, while the next ones are fetched.
#pragma once

#include "backends/cpu/kernels/linked_tile.h"
#include "backends/cpu/kernels/sweep.h"

namespace cotan::cpu {

class ThinWeightGradient {
 public:
  static bool suits(const ConvolutionShape& shape);

  ThinWeightGradient(const ConvolutionShape& shape, int threads);
  const char* name() const { return "thin"; }
  int64_t scratch_floats() const { return image_.floats() + parts_ * rows_ * columns_; }
  void run(const float* x, const float* dy, float* dweights, float* scratch) const;

 private:
  void add_pixels(Interval pixels, const float* thin, const float* wide, float* sums) const;

  bool x_is_thin_;
  Sweep sweep_;
  PaddedImage image_;       // the thin one
  int64_t rows_, columns_;  // of the sums: the thin side, and the wide one
  int64_t pixels_, line_pixels_;
  int parts_;  // of the pixels, each with sums of its own
  Isa isa_;
};

}  // namespace cotan::cpu
