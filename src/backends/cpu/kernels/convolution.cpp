// Chooses the algorithm for a convolution, by its shape.
#include "backends/cpu/kernels/convolution.h"

#include <variant>

#include "backends/cpu/kernels/depthwise.h"
#include "backends/cpu/kernels/depthwise_gradient.h"
#include "backends/cpu/kernels/implicit_gemm.h"
#include "backends/cpu/kernels/line_winograd.h"
#include "backends/cpu/kernels/small_images.h"
#include "backends/cpu/kernels/thin_gradient.h"
#include "backends/cpu/kernels/winograd.h"

namespace cotan::cpu {

struct Convolution::Plan {
  std::variant<ImplicitGemm, Depthwise, Winograd, LineWinograd, SmallImages> algorithm;

  /// Calls `body(algorithm)`, unless that is one for plain weights alone.
  template <class Body>
  void if_it_packs(const Body& body) const {
    std::visit(
        [&](const auto& chosen) {
          if constexpr (requires { chosen.packed_floats(); }) body(chosen);
        },
        algorithm);
  }

  /// The plan of plain products that packs the weights, or null.
  const ImplicitGemm* products() const {
    const auto* lines = std::get_if<LineWinograd>(&algorithm);
    return lines ? &lines->plain() : std::get_if<ImplicitGemm>(&algorithm);
  }
};

bool has_narrow_groups(const ConvolutionShape& shape, ConvolutionPass pass) { return Depthwise::suits(shape, pass); }

Convolution::Convolution(const ConvolutionShape& shape, ConvolutionPass pass, bool weights_are_packed, int threads,
                         DType weight_type) {
  if (has_narrow_groups(shape, pass))
    plan_ = std::make_shared<Plan>(Plan{Depthwise(shape, pass, weights_are_packed, threads)});
  else if (!weights_are_packed && SmallImages::suits(shape))
    plan_ = std::make_shared<Plan>(Plan{SmallImages(shape, pass, threads)});
  else if (const int tile = winograd_tile(shape))
    plan_ = std::make_shared<Plan>(Plan{Winograd(tile, shape, pass, weights_are_packed, weight_type, threads)});
  else if (LineWinograd::suits(shape))
    plan_ = std::make_shared<Plan>(Plan{LineWinograd(shape, pass, weights_are_packed, weight_type, threads)});
  else
    plan_ = std::make_shared<Plan>(Plan{ImplicitGemm(shape, pass, weights_are_packed, weight_type, threads)});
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
  int64_t floats = 0;
  plan_->if_it_packs([&](const auto& algorithm) { floats = algorithm.packed_floats(); });
  return floats;
}

void Convolution::pack_weights(const void* weights, float* packed) const {
  plan_->if_it_packs([&](const auto& algorithm) { algorithm.pack_weights(weights, packed); });
}

bool Convolution::can_unpack() const {
  const ImplicitGemm* products = plan_->products();
  return !products || products->reads_every_tap();
}

void Convolution::unpack_weights(const float* packed, void* weights) const {
  plan_->if_it_packs([&](const auto& algorithm) { algorithm.unpack_weights(packed, weights); });
}

std::string Convolution::packed_form() const {
  const ImplicitGemm* products = plan_->products();
  if (!products) return algorithm();
  const auto [depth, height, width] = products->phases();
  return std::to_string(depth) + "x" + std::to_string(height) + "x" + std::to_string(width) + " phases";
}

const char* Convolution::algorithm() const {
  return std::visit([](const auto& algorithm) { return algorithm.name(); }, plan_->algorithm);
}

struct ConvolutionWeightGradient::Plan {
  std::variant<ImplicitGemmWeightGradient, DepthwiseWeightGradient, WinogradWeightGradient, SmallImagesWeightGradient,
               ThinWeightGradient>
      algorithm;
};

ConvolutionWeightGradient::ConvolutionWeightGradient(const ConvolutionShape& shape, int threads) {
  if (is_depthwise(shape))
    plan_ = std::make_shared<Plan>(Plan{DepthwiseWeightGradient(shape, threads)});
  else if (SmallImagesWeightGradient::suits(shape))
    plan_ = std::make_shared<Plan>(Plan{SmallImagesWeightGradient(shape, threads)});
  else if (const int tile = winograd_tile(shape))
    plan_ = std::make_shared<Plan>(Plan{WinogradWeightGradient(tile, shape, threads)});
  else if (ThinWeightGradient::suits(shape))
    plan_ = std::make_shared<Plan>(Plan{ThinWeightGradient(shape, threads)});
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

const char* ConvolutionWeightGradient::algorithm() const {
  return std::visit([](const auto& algorithm) { return algorithm.name(); }, plan_->algorithm);
}

}  // namespace cotan::cpu
