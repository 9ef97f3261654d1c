// Any convolution as matrix products that read each patch straight from the image.
#pragma once

#include <vector>

#include "backends/cpu/kernels/convolution.h"
#include "backends/cpu/kernels/product.h"
#include "backends/cpu/kernels/sweep.h"

namespace cotan::cpu {

/// result[pixel, channel] = patches[pixel, (source channel, tap)] weights[(source channel, tap), channel]
class ImplicitGemm {
 public:
  ImplicitGemm(const ConvolutionShape& shape, ConvolutionPass pass, bool weights_are_packed, DType weight_type,
               int threads);
  const char* name() const { return "implicit gemm"; }
  int64_t scratch_floats() const;
  int64_t packed_floats() const;
  void pack_weights(const void* weights, float* packed) const;
  void unpack_weights(const float* packed, void* weights) const;
  /// Each has its own packed taps. A result that is shorter than the stride has fewer along that axis.
  std::array<int64_t, 3> phases() const { return phases_; }
  bool reads_every_tap() const { return unread_taps_ == 0; }
  void run(const float* source, const float* weights, float* result, const Epilogue& epilogue, float* scratch) const;

 private:
  /// The product for one sweep, and where each of its operands starts.
  struct Part {
    Product product;
    int64_t source, weights, packed, result;
  };

  ImplicitGemm(const ConvolutionShape& shape, bool is_forward, const std::vector<Sweep>& sweeps,
               bool weights_are_packed, DType weight_type, int threads);

  PaddedImage image_;
  std::vector<Part> parts_;
  std::array<int64_t, 3> phases_;
  int64_t result_rows_, result_channels_, unread_taps_, weight_bytes_;
  bool weights_are_packed_;
  int threads_;
};

/// dweights[channel, (source channel, tap)] is the transpose of patches[(source channel, tap), pixel] dy[pixel,
/// channel].
class ImplicitGemmWeightGradient {
 public:
  ImplicitGemmWeightGradient(const ConvolutionShape& shape, int threads);
  const char* name() const { return "implicit gemm"; }
  int64_t scratch_floats() const { return image_.floats() + product_.scratch_floats(); }
  void run(const float* x, const float* dy, float* dweights, float* scratch) const;

 private:
  Sweep sweep_;
  PaddedImage image_;
  Product product_;
  int threads_;
  bool is_projection_;
};

}  // namespace cotan::cpu
