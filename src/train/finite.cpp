#include "train/finite.h"

#include <cmath>

#include "ir/fail.h"

namespace cotan {
namespace {

template <class Real>
bool is_still_finite(const Tensor& tuned, const Tensor& before) {
  const auto is_finite = [](Real x) { return std::isfinite(x); };
  const Tensor now = tuned.to(Device::Cpu).cast(dtype_of<Real>());
  if (std::ranges::all_of(now.data<Real>(), is_finite)) return true;
  return before && std::ranges::equal(now.data<Real>(), before.to_vector<Real>(),
                                      [&](Real x, Real was) { return is_finite(x) || !is_finite(was); });
}

}  // namespace

void require_still_finite(const std::string& name, const Tensor& tuned, const Tensor& before) {
  if (!is_float(tuned.dtype())) return;
  require(tuned.dtype() == DType::F64 ? is_still_finite<double>(tuned, before) : is_still_finite<float>(tuned, before),
          "training has made \"{}\" not finite, so it cannot be saved; lower the learning rate", name);
}

}  // namespace cotan
