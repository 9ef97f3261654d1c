// Chooses the algorithm for a convolution, by its shape.
#include "backends/cpu/kernels/convolution.h"

#include <variant>

#include "backends/cpu/kernels/depthwise.h"
#include "backends/cpu/kernels/implicit_gemm.h"

namespace cotan::cpu {
namespace {

bool is_depthwise(const ConvolutionShape& shape) {
  return shape.groups == shape.in_channels && shape.groups == shape.out_channels;
}

}  // namespace

struct Convolution::Plan {
  std::variant<ImplicitGemm, Depthwise> algorithm;
};

Convolution::Convolution(const ConvolutionShape& shape, ConvolutionPass pass, bool weights_are_packed, int threads) {
  if (is_depthwise(shape))
    plan_ = std::make_shared<Plan>(Plan{Depthwise(shape, pass, weights_are_packed, threads)});
  else
    plan_ = std::make_shared<Plan>(Plan{ImplicitGemm(shape, pass, weights_are_packed, threads)});
}

size_t Convolution::scratch_bytes() const {
  return std::visit([](const auto& algorithm) { return algorithm.scratch_floats(); }, plan_->algorithm) * sizeof(float);
}

void Convolution::run(const float* source, const float* weights, float* result, const Epilogue& epilogue,
                      void* scratch) const {
  std::visit(
      [&](const auto& algorithm) { algorithm.run(source, weights, result, epilogue, static_cast<float*>(scratch)); },
      plan_->algorithm);
}

int64_t Convolution::packed_floats() const {
  return std::visit([](const auto& algorithm) { return algorithm.packed_floats(); }, plan_->algorithm);
}

void Convolution::pack_weights(const float* weights, float* packed) const {
  std::visit([&](const auto& algorithm) { algorithm.pack_weights(weights, packed); }, plan_->algorithm);
}

int Convolution::packed_format() const { return static_cast<int>(plan_->algorithm.index()); }

struct ConvolutionWeightGradient::Plan {
  std::variant<ImplicitGemmWeightGradient, DepthwiseWeightGradient> algorithm;
};

ConvolutionWeightGradient::ConvolutionWeightGradient(const ConvolutionShape& shape, int threads) {
  if (is_depthwise(shape))
    plan_ = std::make_shared<Plan>(Plan{DepthwiseWeightGradient(shape, threads)});
  else
    plan_ = std::make_shared<Plan>(Plan{ImplicitGemmWeightGradient(shape, threads)});
}

size_t ConvolutionWeightGradient::scratch_bytes() const {
  return std::visit([](const auto& algorithm) { return algorithm.scratch_floats(); }, plan_->algorithm) * sizeof(float);
}

void ConvolutionWeightGradient::run(const float* x, const float* dy, float* dweights, void* scratch) const {
  std::visit([&](const auto& algorithm) { algorithm.run(x, dy, dweights, static_cast<float*>(scratch)); },
             plan_->algorithm);
}

}  // namespace cotan::cpu
