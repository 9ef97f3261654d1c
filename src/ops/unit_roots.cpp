// The roots of unity, from angles that are reduced in integers.
#include "ops/unit_roots.h"

#include <bit>
#include <numbers>

namespace cotan {
namespace {

constexpr int64_t kMostDirect = 256;  // so few sines take microseconds

/// Exact at each quarter of a turn.
std::complex<double> root(int64_t k, int64_t n) {
  constexpr std::complex<double> kQuarters[] = {{1, 0}, {0, -1}, {-1, 0}, {0, 1}};
  const int64_t quarters = (8 * k + n) / (2 * n);  // the nearest
  return kQuarters[quarters % 4] * std::polar(1.0, std::numbers::pi / 2 * (quarters * n - 4 * k) / n);
}

}  // namespace

UnitRoots::UnitRoots(int64_t n) : shift_(n <= kMostDirect ? 0 : (std::bit_width<uint64_t>(n) - 1) / 2) {
  const int64_t step = int64_t{1} << shift_;
  for (int64_t k = 0; k < n; k += step) coarse_.push_back(root(k, n));
  for (int64_t k = 0; k < step; ++k) {
    const double half_angle = std::numbers::pi * k / n, sine = std::sin(half_angle);
    fine_.emplace_back(-2 * sine * sine, -std::sin(2 * half_angle));
  }
}

std::vector<std::complex<double>> chirp_of(int64_t n) {
  const UnitRoots roots(2 * n);
  std::vector<std::complex<double>> chirp(n);
  for (int64_t j = 0, square = 0; j < n; ++j) {
    chirp[j] = roots[square];
    square += 2 * j + 1;
    if (square >= 2 * n) square -= 2 * n;
  }
  return chirp;
}

}  // namespace cotan
