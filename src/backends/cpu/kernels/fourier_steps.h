// The vector loops that a Fourier transform is made of. They take complex numbers as pairs, as tensors have them.
//
// All transforms here go forwards. An inverse is the same between two conjugations, which cost nothing beside the
// loads and stores.
#pragma once

#include "backends/cpu/kernels/fourier_tables.h"
#include "backends/cpu/platform.h"

namespace cotan::cpu {

/// What a step does to numbers on their way in or out: each is multiplied by `real`, and its imaginary part by
/// `imaginary` instead.
template <class T>
struct PartFactors {
  T real = 1, imaginary = 1;
};

/// Short rows, which are transformed whole.
template <class T>
struct ShortRows {
  const LaneTables<T>& tables;  ///< Of half the length, for real rows of an even one.
  const T* untangling_roots;
  int64_t length;
  bool is_real, is_inverse;
  PartFactors<T> in, out;
};

/// Neighbouring blocks of a matrix's columns or rows, each of which fills the lanes.
struct Blocks {
  int64_t first, count;
};

template <class T>
struct FourierKernels {
  int64_t lanes;

  /// Takes a row in each lane, up to `lanes` of them. `points` has room for `tables.length` + 1.
  void (*transform_short_rows)(const ShortRows<T>& job, const T* x, T* y, int64_t rows, T* points);

  /// The two steps for a matrix. For each block, `points` has room for one more than the length that is transformed.
  void (*transform_columns)(const MatrixTables<T>& tables, Blocks blocks, const T* x, PartFactors<T> in, T* points,
                            T* between);
  void (*transform_rows)(const MatrixTables<T>& tables, Blocks blocks, const T* between, T* points, T* y,
                         PartFactors<T> out);

  /// A real signal of 2 n points is transformed as n complex ones, which tangles the spectra of its even and its odd
  /// points. This parts them: with a = x[k], b the conjugate of x[n - k], and t = roots[k] (a - b),
  ///
  ///   y[k] = a + b + t        y[n - k] = the conjugate of a + b - t
  ///
  /// is twice the real signal's spectrum. With the roots' conjugates the same goes back. It takes k from `begin` to
  /// `end`, within 1 to n / 2, and may work in place.
  void (*untangle)(const T* x, const T* roots, bool is_inverse, int64_t n, int64_t begin, int64_t end, T* y);

  /// y = x times `table`, for `count` complex numbers. It may work in place.
  void (*multiply)(const T* x, PartFactors<T> in, const T* table, int64_t count, T* y, PartFactors<T> out);
};

template <class T>
FourierKernels<T> fourier_kernels(Isa isa);

}  // namespace cotan::cpu
