// Runs an integer convolution as a product of patches, or else depthwise.
#include "backends/cpu/kernels/integer_convolution.h"

#include <variant>

#include "backends/cpu/kernels/integer_depthwise.h"
#include "backends/cpu/kernels/integer_depthwise_slab.h"
#include "backends/cpu/kernels/integer_product.h"

namespace cotan::cpu {
namespace {

/// Each group is a matrix product.
class PatchProduct : public IntegerProduct {
 public:
  PatchProduct(const IntegerConvolutionShape& shape, int threads)
      : IntegerProduct(product_of(shape), threads), weights_(weights_of(shape)), threads_(threads) {}

  const char* name() const { return "implicit gemm"; }
  int64_t packed_bytes() const { return panels_bytes(weights_); }
  void pack_weights(const void* weights, void* packed) const { pack_panels(weights_, weights, packed, threads_); }
  void unpack_weights(const void* packed, void* weights) const { unpack_panels(weights_, packed, weights); }

 private:
  static IntegerProductShape product_of(const IntegerConvolutionShape& shape) {
    return {.matrices = shape.groups,
            .images = shape.batch,
            .window = shape.window,
            .channels = shape.in_channels / shape.groups,
            .columns = shape.out_channels / shape.groups,
            .a_matrix_stride = shape.in_channels / shape.groups,
            .a_pixel_stride = shape.in_channels,
            .a_is_signed = shape.x_is_signed,
            .b_is_signed = shape.weights_are_signed,
            .is_grouped = true};
  }

  static WeightMatrices weights_of(const IntegerConvolutionShape& shape) {
    const int64_t taps = kernel_taps(shape.window);
    const int64_t inputs = shape.in_channels / shape.groups, outputs = shape.out_channels / shape.groups;
    return {.count = shape.groups,
            .taps = taps,
            .channels = inputs,
            .columns = outputs,
            .matrix_stride = outputs * inputs * taps,
            .tap_stride = 1,
            .channel_stride = taps,
            .column_stride = inputs * taps,
            .is_signed = shape.weights_are_signed};
  }

  WeightMatrices weights_;
  int threads_;
};

using Algorithm = std::variant<PatchProduct, IntegerDepthwise>;

Algorithm choose_algorithm(const IntegerConvolutionShape& shape, int threads) {
  if (shape.groups > 1 && shape.in_channels == shape.groups && shape.out_channels >= shape.groups &&
      shape.out_channels <= kMostRepeats * shape.groups)
    return IntegerDepthwise(shape, threads);
  return PatchProduct(shape, threads);
}

}  // namespace

struct IntegerConvolution::Plan {
  Algorithm algorithm;
};

IntegerConvolution::IntegerConvolution(const IntegerConvolutionShape& shape, int threads)
    : plan_(std::make_shared<Plan>(Plan{choose_algorithm(shape, threads)})) {}

size_t IntegerConvolution::scratch_bytes() const {
  return std::visit([](const auto& algorithm) { return algorithm.scratch_bytes(); }, plan_->algorithm);
}

void IntegerConvolution::run(const IntegerOperands& operands, void* y, const IntegerEpilogue& epilogue,
                             void* scratch) const {
  std::visit([&](const auto& algorithm) { algorithm.run(operands, y, epilogue, scratch); }, plan_->algorithm);
}

int64_t IntegerConvolution::packed_bytes() const {
  return std::visit([](const auto& algorithm) { return algorithm.packed_bytes(); }, plan_->algorithm);
}

void IntegerConvolution::pack_weights(const void* weights, void* packed) const {
  std::visit([&](const auto& algorithm) { algorithm.pack_weights(weights, packed); }, plan_->algorithm);
}

void IntegerConvolution::unpack_weights(const void* packed, void* weights) const {
  std::visit([&](const auto& algorithm) { algorithm.unpack_weights(packed, weights); }, plan_->algorithm);
}

const char* IntegerConvolution::algorithm() const {
  return std::visit([](const auto& algorithm) { return algorithm.name(); }, plan_->algorithm);
}

}  // namespace cotan::cpu
