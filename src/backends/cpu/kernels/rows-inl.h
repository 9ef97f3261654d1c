// Reductions along one row of floats. Included once per target.
#if defined(COTAN_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_ROWS_INL_H
#undef COTAN_ROWS_INL_H
#else
#define COTAN_ROWS_INL_H
#endif

#include <algorithm>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {

/// The sum of `term(index, lanes)` over the vectors of a row. Whatever the term has in the lanes of a tail is ignored.
template <class Term>
HWY_INLINE float sum_over(int64_t count, const Term& term) {
  constexpr int64_t kRun = 256 * kLanes;  // summed apart, which keeps rounding errors small in a long row
  Floats total = zeros();
  for (int64_t index = 0; index < count;) {
    const int64_t end = std::min(count, index + kRun);
    Floats even = zeros(), odd = zeros();
    for (; index + 2 * kLanes <= end; index += 2 * kLanes) {
      even += term(index, AllLanes{});
      odd += term(index + kLanes, AllLanes{});
    }
    for_each_vector(end - index,
                    [&](int64_t at, auto lanes) COTAN_INLINE { even += fill_tail(term(index + at, lanes), lanes, 0); });
    index = end;
    total += even + odd;
  }
  return sum_of_lanes(total);
}

/// -inf for an empty row. A NaN may or may not be passed on.
HWY_INLINE float row_maximum(const float* x, int64_t count) {
  Floats even = splat(-kInfinity), odd = even;
  int64_t index = 0;
  for (; index + 2 * kLanes <= count; index += 2 * kLanes) {
    even = hn::Max(even, load(x + index));
    odd = hn::Max(odd, load(x + index + kLanes));
  }
  for_each_vector(count - index, [&](int64_t at, auto lanes) COTAN_INLINE {
    even = hn::Max(even, fill_tail(load(x + index + at, lanes), lanes, -kInfinity));
  });
  return max_of_lanes(hn::Max(even, odd));
}

}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
