// The roots of unity, for the tables of Fourier transforms.
#pragma once

#include <complex>
#include <cstdint>
#include <vector>

namespace cotan {

/// exp(-2 pi i k / n), within about an ulp of 1. A long table costs a multiplication for each entry, and not a sine.
class UnitRoots {
 public:
  explicit UnitRoots(int64_t n);

  /// For k from 0 to n - 1.
  std::complex<double> operator[](int64_t k) const {
    const std::complex<double> near = coarse_[k >> shift_], change = fine_[k & (std::ssize(fine_) - 1)];
    return near + near * change;
  }

 private:
  int shift_;
  std::vector<std::complex<double>> coarse_;  ///< Every 2^shift-th root.
  std::vector<std::complex<double>> fine_;    ///< The first 2^shift, less 1: so small that their rounding is lost.
};

/// exp(-pi i j^2 / n) for each j below n. Since 2 j k = j^2 + k^2 - (k - j)^2, a transform of any length is a
/// convolution between two multiplications by this (Bluestein's method).
std::vector<std::complex<double>> chirp_of(int64_t n);

}  // namespace cotan
