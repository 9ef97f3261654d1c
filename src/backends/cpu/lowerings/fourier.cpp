// Connects Fourier transforms to their kernel.
#include "backends/cpu/lowerings/fourier.h"

#include "backends/cpu/kernels/fourier.h"
#include "ops/fourier.h"

namespace cotan::cpu {
namespace {

template <class T>
Routine lower_as(const Site& site) {
  const auto& transform = attributes<FourierAttributes>(site.node);
  const FourierPlan<T> plan({.rows = transform.rows(site.operands[0].shape),
                             .length = transform.length,
                             .is_real = transform.is_real,
                             .is_inverse = transform.is_inverse,
                             .scale = transform.scale},
                            site.threads);
  return {fmt::format("fourier ({})", plan.method()), plan.scratch_bytes(),
          [plan](const Invocation& call) { plan.run(call.operand<T>(0), call.result<T>(), call.scratch); }};
}

Routine lower_fourier(const Site& site) {
  return site.dtypes[0] == DType::F64 ? lower_as<double>(site) : lower_as<float>(site);
}

}  // namespace

std::vector<Lowering> fourier_lowerings() {
  return {{.kind = OpKind::Fourier, .lower = lower_fourier, .takes_f64 = true}};
}

}  // namespace cotan::cpu
