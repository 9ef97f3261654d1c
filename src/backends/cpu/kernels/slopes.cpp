// The loop uses the functions that fused kernels have, and so gives the same bits. The compiler merges what they share.
#include "backends/cpu/kernels/slopes.h"

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/slopes.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

// So long a formula leaves few loads in flight, so the streams are asked for this many floats ahead.
constexpr int64_t kLead = 512;

template <Floats (*Activate)(Floats), Floats (*Differentiate)(Floats)>
void activate_with_slopes(const float* x, int64_t count, float* y, float* slopes) {
  for_each_vector(count, [&](int64_t at, auto lanes) COTAN_INLINE {
    __builtin_prefetch(x + at + kLead), __builtin_prefetch(slopes + at + kLead);
    const Floats given = load(x + at, lanes);
    store(Activate(given), y + at, lanes);
    store(Differentiate(given), slopes + at, lanes);
  });
}

SlopeKernel choose_kernel(Activation activation) {
  switch (activation) {
    case Activation::Gelu: return activate_with_slopes<math::gelu, math::gelu_derivative>;
    case Activation::GeluTanh: return activate_with_slopes<math::gelu_tanh, math::gelu_tanh_derivative>;
    case Activation::Silu: return activate_with_slopes<math::silu, math::silu_derivative>;
    default: return nullptr;
  }
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

SlopeKernel slope_kernel(Isa isa, Activation activation) { return COTAN_DISPATCH(isa, choose_kernel)(activation); }

}  // namespace cotan::cpu
#endif
