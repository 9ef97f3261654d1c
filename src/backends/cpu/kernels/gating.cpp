// Gates, with the functions that fused kernels have for them, and so the same bits.
#include "backends/cpu/kernels/gating.h"

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/gating.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

template <Floats (*Activate)(Floats)>
void apply_gate(float* gates, const float* values, int64_t count) {
  for (int64_t at = 0; at < count; at += kLanes) store(Activate(load(gates + at)) * load(values + at), gates + at);
}

GateKernel choose_gate(Activation activation) {
  switch (activation) {
    case Activation::Silu: return apply_gate<math::silu>;
    case Activation::Gelu: return apply_gate<math::gelu>;
    case Activation::GeluTanh: return apply_gate<math::gelu_tanh>;
    default: return nullptr;
  }
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

GateKernel gate_kernel(Isa isa, Activation activation) { return COTAN_DISPATCH(isa, choose_gate)(activation); }

}  // namespace cotan::cpu
#endif
