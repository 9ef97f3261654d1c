// The little arithmetic that the optimizers do on the host.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

namespace cotan::fitting {

using Vector = std::vector<double>;

inline double dot(std::span<const double> a, std::span<const double> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0);
}

inline void add_multiple(std::span<double> to, double factor, std::span<const double> x) {
  for (size_t i = 0; i < to.size(); ++i) to[i] += factor * x[i];
}

/// x + length * direction.
inline Vector moved(Vector x, double length, const Vector& direction) {
  add_multiple(x, length, direction);
  return x;
}

inline Vector scaled(Vector x, double factor) {
  for (double& element : x) element *= factor;
  return x;
}

inline double largest(std::span<const double> x) {
  double size = 0;
  for (const double element : x) size = std::max(size, std::abs(element));
  return size;
}

/// The largest element, with each in a unit of its own.
inline double largest_share(std::span<const double> x, std::span<const double> units) {
  double share = 0;
  for (size_t i = 0; i < x.size(); ++i) share = std::max(share, std::abs(x[i]) / units[i]);
  return share;
}

/// No square overflows or vanishes on the way.
inline double norm(std::span<const double> x) {
  const double unit = largest(x);
  if (unit == 0) return 0;
  double total = 0;
  for (const double element : x) total += (element / unit) * (element / unit);
  return unit * std::sqrt(total);
}

inline bool are_finite(std::span<const double> x) {
  return std::ranges::all_of(x, [](double element) { return std::isfinite(element); });
}

}  // namespace cotan::fitting
