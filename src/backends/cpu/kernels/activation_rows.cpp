// A loop for each activation that commonly follows a layer.
#include "backends/cpu/kernels/activation_rows.h"

#include "backends/cpu/kernels/dispatch.h"
#include "cotan/nn.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/activation_rows.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

using Formula = Floats (*)(Floats x, Floats alpha, Floats beta);

template <Floats (*Function)(Floats)>
HWY_INLINE Floats without_options(Floats x, Floats /*alpha*/, Floats /*beta*/) {
  return Function(x);
}

HWY_INLINE Floats hard_sigmoid(Floats x, Floats alpha, Floats beta) {
  return at_most(at_least(hn::MulAdd(x, alpha, beta), zeros()), splat(1.f));
}
HWY_INLINE Floats hard_swish(Floats x) { return x * hard_sigmoid(x, splat(1.f / 6), splat(0.5f)); }
HWY_INLINE Floats leaky_relu(Floats x, Floats alpha, Floats /*beta*/) {
  return hn::IfThenElse(x > zeros(), x, x * alpha);
}

template <Formula Apply>
void activate(const FloatRows& given, float alpha, float beta) {
  auto [data, rows, columns, pitch] = given;
  if (pitch == columns) columns *= rows, rows = 1;
  const Floats alphas = splat(alpha), betas = splat(beta);
  for (float* row = data; rows-- > 0; row += pitch)
    for_each_vector(columns, [&](int64_t at, auto lanes)
                                 COTAN_INLINE { store(Apply(load(row + at, lanes), alphas, betas), row + at, lanes); });
}

auto loop_for(Activation kind) -> decltype(&activate<leaky_relu>) {
  switch (kind) {
    case Activation::Gelu: return activate<without_options<math::gelu>>;
    case Activation::GeluTanh: return activate<without_options<math::gelu_tanh>>;
    case Activation::Silu: return activate<without_options<math::silu>>;
    case Activation::HardSwish: return activate<without_options<hard_swish>>;
    case Activation::HardSigmoid: return activate<hard_sigmoid>;
    case Activation::LeakyRelu: return activate<leaky_relu>;
    default: return nullptr;
  }
}

void add_column_sums(const FloatRows& given, float* sums) {
  const FloatRows block = given;  // a copy cannot alias the stores
  for_each_vector(block.columns, [&](int64_t column, auto lanes) COTAN_INLINE {
    const float* at = block.data + column;
    Floats even = zeros(), odd = zeros();
    for (int64_t pairs = block.rows / 2; pairs > 0; --pairs, at += 2 * block.pitch)
      even += load(at, lanes), odd += load(at + block.pitch, lanes);
    if (block.rows % 2 != 0) even += load(at, lanes);
    store(load(sums + column, lanes) + (even + odd), sums + column, lanes);
  });
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

RowActivation::RowActivation(Activation kind, double alpha, double beta)
    : loop_(COTAN_DISPATCH(active_isa(), loop_for)(kind)),
      alpha_(static_cast<float>(alpha)),
      beta_(static_cast<float>(beta)) {}

void add_column_sums(Isa isa, const FloatRows& rows, float* sums) { COTAN_DISPATCH(isa, add_column_sums)(rows, sums); }

}  // namespace cotan::cpu
#endif
