// Keeps a strip of one sum's columns in registers while its terms go by.
#include "backends/cpu/kernels/weighted_rows.h"

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/thread_pool.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/weighted_rows.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

constexpr int kStripVectors = 8;  // two multiply-adds start in each cycle, and take four

template <int Vectors, class Lanes>
HWY_INLINE void sum_strip(const WeightedRows& p, int64_t sum, int64_t column, Lanes lanes) {
  Floats totals[Vectors];
  COTAN_UNROLL
  for (Floats& total : totals) total = zeros();
  for (int64_t term = sum * p.terms; term < (sum + 1) * p.terms; ++term) {
    const float* const row = p.table + p.rows[term] * p.columns + column;
    const Floats weight = splat(p.weights[term]);
    COTAN_UNROLL
    for (int vector = 0; vector < Vectors; ++vector)
      totals[vector] = hn::MulAdd(weight, load(row + vector * kLanes, lanes), totals[vector]);
  }
  float* const result = p.result + sum * p.columns + column;
  COTAN_UNROLL
  for (int vector = 0; vector < Vectors; ++vector) store(totals[vector], result + vector * kLanes, lanes);
}

void sum_rows(const WeightedRows& p, int64_t begin, int64_t end) {
  constexpr int64_t kStrip = kStripVectors * kLanes;
  const int64_t whole = p.columns / kStrip * kStrip;
  for (int64_t sum = begin; sum < end; ++sum) {
    for (int64_t column = 0; column < whole; column += kStrip) sum_strip<kStripVectors>(p, sum, column, AllLanes{});
    for_each_vector(p.columns - whole,
                    [&](int64_t column, auto lanes) COTAN_INLINE { sum_strip<1>(p, sum, whole + column, lanes); });
  }
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

void sum_weighted_rows(const WeightedRows& problem, int threads) {
  constexpr double kCyclesPerElement = 0.15;  // from L2
  const auto sum_rows = COTAN_DISPATCH(active_isa(), sum_rows);
  parallel_ranges(threads, problem.sums, kCyclesPerElement * static_cast<double>(problem.terms * problem.columns),
                  [&](int64_t begin, int64_t end, int) { sum_rows(problem, begin, end); });
}

}  // namespace cotan::cpu
#endif
