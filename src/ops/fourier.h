// The discrete Fourier transform of each row. It is linear, and any axes may lead.
//
//   Fourier   (x) -> y, both f32 or both f64
//
//   is_real   is_inverse   x                      y
//   no        either       [..., N, 2]            [..., N, 2]
//   yes       no           [..., N]               [..., N / 2 + 1, 2]
//   yes       yes          [..., N / 2 + 1, 2]    [..., N]
//
// y[k] = scale * (the sum over j < N of x[j] * exp(-2 pi i j k / N)), with the other sign if it is inverse. A last axis
// of 2 has the real and the imaginary part. The bins that a real signal's spectrum leaves out are the conjugates of
// those that it has. Bin 0 is its own mirror image, as is bin N / 2 if N is even. Their imaginary parts are exactly 0
// in a result, and have no effect in an operand, whatever they hold.
#pragma once

#include "ops/op.h"

namespace cotan {

struct FourierAttributes {
  int64_t length;  ///< N, at least 1.
  bool is_real = false, is_inverse = false;
  double scale = 1;

  bool reads_reals() const { return is_real && !is_inverse; }
  bool gives_reals() const { return is_real && is_inverse; }
  /// The length of the spectrum.
  int64_t bins() const { return is_real ? length / 2 + 1 : length; }
  Shape result_shape(const Shape& x) const;
  /// How many transforms there are in an operand of this shape.
  int64_t rows(const Shape& x) const { return x.element_count() / (reads_reals() ? length : 2 * bins()); }
};
std::string describe(const FourierAttributes& transform);

Value fourier(const Value& x, const FourierAttributes& transform);

/// The same from smaller transforms, and in the end from matmuls.
Value decomposed_fourier(const Value& x, const FourierAttributes& transform);
/// A real transform from a complex one of the same length.
Value real_from_complex(const Value& x, const FourierAttributes& transform);

/// Bools [bins, 2]: whether a bin of a real signal's spectrum is its own mirror image.
Value is_own_mirror(Graph& graph, const FourierAttributes& transform);

}  // namespace cotan
