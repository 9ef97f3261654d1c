// A Fourier transform in each lane of a vector, in place. Included once per target.
//
// Lanes never meet, so nothing is shuffled, any radix is as simple as the next, and a NaN stays in its lane. A point is
// two vectors, which with AVX2 fill a cache line:
//
//   points[slot][real or imaginary][lane]
#if defined(COTAN_BUTTERFLIES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_BUTTERFLIES_INL_H
#undef COTAN_BUTTERFLIES_INL_H
#else
#define COTAN_BUTTERFLIES_INL_H
#endif

#include <numbers>

#include "backends/cpu/kernels/fourier_tables.h"
#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {

template <class T>
inline constexpr hn::ScalableTag<T> kTagOf;
template <class T>
using VectorOf = hn::Vec<hn::ScalableTag<T>>;
template <class T>
inline constexpr int64_t kLanesIn = hn::MaxLanes(kTagOf<T>);
/// The elements in a point.
template <class T>
inline constexpr int64_t kPoint = 2 * kLanesIn<T>;

/// A complex number in each lane.
template <class T>
struct Point {
  VectorOf<T> re, im;

  static HWY_INLINE Point at(const T* from) { return {load(from), load(from + kLanesIn<T>)}; }
  /// The same entry of a table in all lanes.
  static HWY_INLINE Point of(const T* entry) { return {hn::Set(kTagOf<T>, entry[0]), hn::Set(kTagOf<T>, entry[1])}; }
  HWY_INLINE void put(T* to) const {
    store(re, to);
    store(im, to + kLanesIn<T>);
  }

  HWY_INLINE Point operator+(Point z) const { return {re + z.re, im + z.im}; }
  HWY_INLINE Point operator-(Point z) const { return {re - z.re, im - z.im}; }
  HWY_INLINE Point operator*(Point z) const {
    return {hn::NegMulAdd(im, z.im, re * z.re), hn::MulAdd(re, z.im, im * z.re)};
  }
  HWY_INLINE Point plus_i(Point z) const { return {re - z.im, im + z.re}; }
  HWY_INLINE Point minus_i(Point z) const { return {re + z.im, im - z.re}; }
  HWY_INLINE Point plus(VectorOf<T> factor, Point z) const {
    return {hn::MulAdd(factor, z.re, re), hn::MulAdd(factor, z.im, im)};
  }
  HWY_INLINE Point minus(VectorOf<T> factor, Point z) const {
    return {hn::NegMulAdd(factor, z.re, re), hn::NegMulAdd(factor, z.im, im)};
  }
};

/// The points that one butterfly reads and then writes.
template <class T, bool kHasTwiddles>
struct Wings {
  T* first;
  int64_t stride;
  const T* twiddles;

  HWY_INLINE Point<T> operator[](int64_t part) const {
    const Point<T> z = Point<T>::at(first + part * stride);
    return kHasTwiddles && part > 0 ? z * Point<T>::of(twiddles + 2 * (part - 1)) : z;
  }
  HWY_INLINE void put(int64_t part, Point<T> z) const { z.put(first + part * stride); }
};

template <class T>
HWY_INLINE void transform_four(Point<T> a, Point<T> b, Point<T> c, Point<T> d, Point<T> (&y)[4]) {
  const Point<T> even_sum = a + c, even_difference = a - c, odd_sum = b + d, odd_difference = b - d;
  y[0] = even_sum + odd_sum;
  y[1] = even_difference.minus_i(odd_difference);
  y[2] = even_sum - odd_sum;
  y[3] = even_difference.plus_i(odd_difference);
}

template <int kRadix, class T, bool kHasTwiddles>
HWY_INLINE void even_butterfly(Wings<T, kHasTwiddles> x) {
  if constexpr (kRadix == 2) {
    const Point<T> a = x[0], b = x[1];
    x.put(0, a + b);
    x.put(1, a - b);
  } else if constexpr (kRadix == 4) {
    Point<T> y[4];
    transform_four(x[0], x[1], x[2], x[3], y);
    COTAN_UNROLL
    for (int part = 0; part < 4; ++part) x.put(part, y[part]);
  } else {
    Point<T> even[4], odd[4];
    transform_four(x[1], x[3], x[5], x[7], odd);
    transform_four(x[0], x[2], x[4], x[6], even);
    // The roots between the axes are (1 - i) and -(1 + i), over the root of 2.
    const VectorOf<T> diagonal = hn::Set(kTagOf<T>, std::numbers::sqrt2_v<T> / 2);
    const Point<T> first = odd[1].minus_i(odd[1]), third = odd[3].plus_i(odd[3]);
    x.put(0, even[0] + odd[0]);
    x.put(4, even[0] - odd[0]);
    x.put(2, even[2].minus_i(odd[2]));
    x.put(6, even[2].plus_i(odd[2]));
    x.put(1, even[1].plus(diagonal, first));
    x.put(5, even[1].minus(diagonal, first));
    x.put(3, even[3].minus(diagonal, third));
    x.put(7, even[3].plus(diagonal, third));
  }
}

/// Points j and radix - j meet the same cosines, and opposite sines. The loops vanish for a known radix up to 7.
template <int kMostPairs, class T, bool kHasTwiddles>
HWY_INLINE void odd_butterfly(Wings<T, kHasTwiddles> x, int64_t radix, const T* HWY_RESTRICT waves) {
  const int64_t pairs = radix / 2;
  Point<T> sums[kMostPairs], differences[kMostPairs];
  const Point<T> first = x[0];
  Point<T> total = first;
#pragma GCC unroll 3
  for (int64_t j = 0; j < pairs; ++j) {
    const Point<T> a = x[j + 1], b = x[radix - 1 - j];
    sums[j] = a + b;
    differences[j] = a - b;
    total = total + sums[j];
  }
  x.put(0, total);
#pragma GCC unroll 3
  for (int64_t k = 0; k < pairs; ++k) {
    Point<T> cosines = first, sines{hn::Zero(kTagOf<T>), hn::Zero(kTagOf<T>)};
#pragma GCC unroll 3
    for (int64_t j = 0; j < pairs; ++j) {
      const Point<T> wave = Point<T>::of(waves + 2 * (k * pairs + j));
      cosines = cosines.plus(wave.re, sums[j]);
      sines = sines.plus(wave.im, differences[j]);
    }
    x.put(k + 1, cosines.plus_i(sines));
    x.put(radix - 1 - k, cosines.minus_i(sines));
  }
}

inline constexpr int kAnyOddRadix = 0;

template <int kRadix, class T, bool kHasTwiddles>
HWY_INLINE void butterfly(Wings<T, kHasTwiddles> x, int64_t radix, const T* waves) {
  if constexpr (kRadix == kAnyOddRadix) {
    odd_butterfly<kLargestRadix / 2>(x, radix, waves);
  } else if constexpr (kRadix % 2 == 1) {
    odd_butterfly<kRadix / 2>(x, kRadix, waves);
  } else {
    even_butterfly<kRadix>(x);
  }
}

template <int kRadix, class T>
HWY_NOINLINE void run_pass(const typename LaneTables<T>::Pass& pass, T* points, int64_t count) {
  const int64_t radix = kRadix == kAnyOddRadix ? pass.radix : kRadix, stride = pass.span * kPoint<T>;
  const T *const twiddles = pass.twiddles.data(), *const waves = pass.waves.data();
  for (T* group = points; group < points + count * kPoint<T>; group += radix * stride) {
    butterfly<kRadix>(Wings<T, false>{group, stride}, radix, waves);
    const T* own = twiddles;
    for (T* first = group + kPoint<T>; first < group + stride; first += kPoint<T>) {
      own += 2 * (radix - 1);
      butterfly<kRadix>(Wings<T, true>{first, stride, own}, radix, waves);
    }
  }
}

template <class T>
void run_pass(const typename LaneTables<T>::Pass& pass, T* points, int64_t count) {
  switch (pass.radix) {
    case 2: return run_pass<2>(pass, points, count);
    case 3: return run_pass<3>(pass, points, count);
    case 4: return run_pass<4>(pass, points, count);
    case 5: return run_pass<5>(pass, points, count);
    case 7: return run_pass<7>(pass, points, count);
    case 8: return run_pass<8>(pass, points, count);
    default: return run_pass<kAnyOddRadix>(pass, points, count);
  }
}

/// Runs the first `passes` passes on `count` points. It goes depth first, so that all but the last few stay in L1.
template <class T>
void run_passes(const LaneTables<T>& tables, size_t passes, T* points, int64_t count) {
  constexpr int64_t kBytesInCache = 16 << 10;  // half of the smallest L1
  if (passes <= 1 || count * kPoint<T> * sizeof(T) <= kBytesInCache) {
    for (size_t pass = 0; pass < passes; ++pass) run_pass(tables.passes[pass], points, count);
    return;
  }
  const auto& last = tables.passes[passes - 1];
  for (int64_t first = 0; first < count; first += last.span)
    run_passes(tables, passes - 1, points + first * kPoint<T>, last.span);
  run_pass(last, points, count);
}

/// The points lie in their `slots`, and the result comes out in order.
template <class T>
void transform_lanes(const LaneTables<T>& tables, T* points) {
  run_passes(tables, tables.passes.size(), points, tables.length);
}

}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
