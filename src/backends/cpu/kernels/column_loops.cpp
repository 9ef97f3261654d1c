// Dot products, scaled sums and rotations of f64 columns, a vector at a time.
#include "backends/cpu/kernels/column_loops.h"

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/column_loops.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::ScalableTag<double> kWhole;
constexpr int64_t kWidth = hn::MaxLanes(kWhole);

/// Calls `body(tag, index)` for whole vectors, and then for single elements.
template <class Body>
HWY_INLINE void for_each_part(int64_t count, const Body& body) {
  int64_t index = 0;
  for (; index + kWidth <= count; index += kWidth) body(kWhole, index);
  for (; index < count; ++index) body(hn::CappedTag<double, 1>(), index);
}

double dot(const double* x, const double* y, int64_t count) {
  constexpr int kChains = 4;  // a core loads for one multiply-add in each cycle, and that takes four
  auto total = hn::Zero(kWhole);
  decltype(total) chains[kChains] = {total, total, total, total};
  int64_t index = 0;
  while (index + kChains * kWidth <= count) {
    COTAN_UNROLL
    for (int i = 0; i < kChains; ++i, index += kWidth)
      chains[i] = hn::MulAdd(load(x + index), load(y + index), chains[i]);
  }
  for (; index + kWidth <= count; index += kWidth) total = hn::MulAdd(load(x + index), load(y + index), total);
  double rest = 0;
  for (; index < count; ++index) rest += x[index] * y[index];
  return hn::GetLane(hn::SumOfLanes(kWhole, (chains[0] + chains[1]) + (chains[2] + chains[3]) + total)) + rest;
}

void add_scaled(double factor, const double* x, double* y, int64_t count) {
  for_each_part(count, [&](auto tag, int64_t index) COTAN_INLINE {
    hn::StoreU(hn::MulAdd(hn::Set(tag, factor), hn::LoadU(tag, x + index), hn::LoadU(tag, y + index)), tag, y + index);
  });
}

void rotate(double cos, double sin, double* x, double* y, int64_t count) {
  for_each_part(count, [&](auto tag, int64_t index) COTAN_INLINE {
    const auto first = hn::LoadU(tag, x + index), second = hn::LoadU(tag, y + index);
    hn::StoreU(hn::MulAdd(hn::Set(tag, sin), second, hn::Set(tag, cos) * first), tag, x + index);
    hn::StoreU(hn::NegMulAdd(hn::Set(tag, sin), first, hn::Set(tag, cos) * second), tag, y + index);
  });
}

ColumnLoops loops() { return {dot, add_scaled, rotate}; }

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

ColumnLoops column_loops() { return COTAN_DISPATCH(active_isa(), loops)(); }

}  // namespace cotan::cpu
#endif
