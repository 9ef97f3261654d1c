// Fourier transforms by each method, against the sum that defines them.
#include "backends/cpu/kernels/fourier.h"

#include <gtest/gtest.h>

#include <cmath>
#include <complex>
#include <cstring>
#include <numbers>
#include <set>

#include "backends/cpu/kernels/kernel_testing.h"
#include "support/allocations.h"

namespace cotan::cpu {
namespace {

using Complex = std::complex<double>;

int64_t width_of(const FourierShape& shape, bool is_spectrum) {
  return !shape.is_real ? 2 * shape.length : is_spectrum ? 2 * (shape.length / 2 + 1) : shape.length;
}

/// All the points that a row stands for.
std::vector<Complex> whole_row(const FourierShape& shape, const float* x) {
  std::vector<Complex> points;
  for (int64_t j = 0, n = shape.length; j < n; ++j) {
    if (shape.is_real && !shape.is_inverse) {
      points.emplace_back(x[j]);
    } else if (shape.is_real && 2 * j > n) {
      points.push_back(std::conj(points[n - j]));
    } else {
      points.emplace_back(x[2 * j], x[2 * j + 1]);
    }
  }
  return points;
}

std::vector<double> by_definition(const FourierShape& shape, const float* x) {
  const int64_t n = shape.length;
  std::vector<Complex> roots;
  for (int64_t k = 0; k < n; ++k)
    roots.push_back(std::polar(1.0, (shape.is_inverse ? 2 : -2) * std::numbers::pi * k / n));
  std::vector<double> y;
  for (int64_t row = 0; row < shape.rows; ++row) {
    const std::vector<Complex> points = whole_row(shape, x + row * width_of(shape, shape.is_inverse));
    for (int64_t k = 0; k < (shape.is_real && !shape.is_inverse ? n / 2 + 1 : n); ++k) {
      Complex sum;
      for (int64_t j = 0, power = 0; j < n; ++j, power += power + k < n ? k : k - n) sum += points[j] * roots[power];
      y.push_back(sum.real() * shape.scale);
      if (!shape.is_real || !shape.is_inverse) y.push_back(sum.imag() * shape.scale);
    }
  }
  return y;
}

/// Gives the method. The last row is all NaN, and must spoil no other.
template <class T>
std::string check(const FourierShape& shape, const Fenced& given, const std::vector<double>& expected, int threads) {
  constexpr int64_t kFloatsEach = std::is_same_v<T, double> ? 2 : 1;
  const int64_t x_width = width_of(shape, shape.is_inverse), y_width = width_of(shape, !shape.is_inverse);
  const Fenced x_memory(given.size() * kFloatsEach), y_memory(shape.rows * y_width * kFloatsEach);
  T *const x = reinterpret_cast<T*>(x_memory + 0), *const y = reinterpret_cast<T*>(y_memory + 0);
  std::copy_n(given + 0, given.size(), x);
  const int64_t good_rows = std::max<int64_t>(shape.rows - 1, 1);
  std::fill(x + good_rows * x_width, x + shape.rows * x_width, NAN);

  const FourierPlan<T> plan(shape, threads);
  const Fenced scratch = scratch_of(plan.scratch_bytes());
  plan.run(x, y, scratch);
  const int64_t allocations = cotan::testing::allocation_count();
  plan.run(x, y, scratch);
  EXPECT_EQ(cotan::testing::allocation_count(), allocations);

  // In f64 it is mostly the plain sum that errs.
  const double tolerance = std::numeric_limits<T>::epsilon() * (8 + (kFloatsEach - 1) * 2 * std::sqrt(shape.length));
  int64_t wrong = 0;
  for (int64_t i = 0; i < good_rows * y_width; ++i) wrong += !(std::abs(y[i] - expected[i]) <= tolerance);
  EXPECT_EQ(wrong, 0) << plan.method() << " in " << sizeof(T) << " bytes";
  return plan.method();
}

TEST(FourierKernels, MatchTheDefinition) {
  constexpr std::pair<int64_t, int64_t> kRowsAndLengths[] = {{1, 1},   {3, 2},   {37, 3},   {19, 20}, {17, 63},
                                                             {9, 64},  {35, 97}, {3, 101},  {2, 214}, {1, 512},
                                                             {2, 646}, {1, 945}, {1, 1024}, {1, 1009}};
  std::set<std::string> methods;
  for (const auto& [rows, length] : kRowsAndLengths) {
    for (int kind = 0; kind < 4; ++kind) {
      const FourierShape shape{rows, length, kind / 2 == 1, kind % 2 == 1, 1 / std::sqrt(length)};
      SCOPED_TRACE(::testing::Message() << rows << " rows of " << length << ", kind " << kind);
      const Fenced x(rows * width_of(shape, shape.is_inverse), 1);
      const std::vector<double> expected = by_definition(shape, x);
      on_every_isa([&](int threads) {
        methods.insert(check<float>(shape, x, expected, threads));
        methods.insert(check<double>(shape, x, expected, threads));
      });
    }
  }
  EXPECT_EQ(methods.size(), 3);
}

TEST(FourierKernels, ThreadsThatShareARowChangeNoBit) {
  for (const int64_t length : {2 * 243 * 245, 243 * 245, 2 * 30011}) {
    for (const bool is_inverse : {false, true}) {
      const FourierShape shape{.rows = 1, .length = length, .is_real = true, .is_inverse = is_inverse};
      const Fenced x(width_of(shape, is_inverse), 1), alone(width_of(shape, !is_inverse)), shared(alone.size());
      on_every_isa([&](int threads) {
        const FourierPlan<float> plan(shape, threads);
        plan.run(x, threads == 1 ? alone : shared, scratch_of(plan.scratch_bytes()));
        EXPECT_TRUE(threads == 1 || std::memcmp(alone, shared, alone.size() * sizeof(float)) == 0) << length;
      });
    }
  }
}

}  // namespace
}  // namespace cotan::cpu
