// A Fourier transform in n log n time from ordinary ops, for the devices and files that have no such op. Each step
// leaves shorter or simpler transforms, which are decomposed in their turn.
#include <bit>
#include <cmath>

#include "ops/building.h"
#include "ops/fourier.h"
#include "ops/unit_roots.h"

namespace cotan {
namespace {

constexpr int64_t kLongestDense = 64;  // a matmul of this depth is quicker than the passes over memory that it saves

using Complex = std::complex<double>;

Complex directed(Complex root, const FourierAttributes& transform) {
  return transform.is_inverse ? std::conj(root) : root;
}

/// A constant of this shape and a last axis of 2, in the graph and the type of `like`.
Value table(const Value& like, Ints shape, const std::function<Complex(int64_t position)>& entry) {
  shape.push_back(2);
  const Tensor values = Tensor::empty(shape, DType::F64);
  auto* entries = static_cast<Complex*>(values.mutable_raw());
  for (int64_t position = 0; position < values.element_count() / 2; ++position) entries[position] = entry(position);
  return like.graph().constant(values.cast(like.dtype()));
}

Value real_part(const Value& z) { return slice(z, -1, {0, 1}); }
Value imaginary_part(const Value& z) { return slice(z, -1, {1, 2}); }

Value complex_product(const Value& x, const Value& y) {
  const Value a = real_part(x), b = imaginary_part(x), c = real_part(y), d = imaginary_part(y);
  return concat({a * c - b * d, a * d + b * c}, -1);
}

/// How many bins of the whole spectrum this one of the operand stands for.
double count_of(int64_t bin, const FourierAttributes& transform) {
  return transform.gives_reals() && bin != 0 && 2 * bin != transform.length ? 2 : 1;
}

// These take [rows, points, parts], with one part for real numbers, and give the result's elements in any shape.

Value by_matmul(const Value& x, const FourierAttributes& transform) {
  const int64_t parts = x.shape()[2], depth = x.shape()[1] * parts, n = transform.length;
  const int64_t width = transform.gives_reals() ? n : transform.bins();
  const UnitRoots roots(n);
  const Value waves = table(x, {depth, width}, [&](int64_t position) {
    const int64_t row = position / width, j = row / parts, k = position % width;
    const Complex unit = row % parts == 0 ? Complex(1, 0) : Complex(0, 1);
    return unit * directed(roots[j * k % n], transform) * (count_of(j, transform) * transform.scale);
  });
  return matmul(flatten(x, 1), flatten(transform.gives_reals() ? real_part(waves) : waves, 1));
}

Value as_complex(const Value& x, const FourierAttributes& transform) {
  const FourierAttributes whole{transform.length, false, transform.is_inverse, transform.scale};
  if (transform.reads_reals()) return slice(fourier(pad(x, {0, 0, 0}, {0, 0, 1}), whole), 1, {0, transform.bins()});
  const Value counted = where(is_own_mirror(x.graph(), transform), x, x * 2);
  return real_part(fourier(pad(counted, {0, 0, 0}, {0, transform.length - transform.bins(), 0}), whole));
}

/// Cooley and Tukey's step: the points as a matrix, transformed down its columns and then along its rows.
Value by_factors(const Value& x, const FourierAttributes& transform, int64_t height) {
  const int64_t width = transform.length / height;
  const auto transposed = [](const Value& matrices) { return transpose(matrices, {0, 2, 1, 3}); };
  const UnitRoots roots(transform.length);
  const Value twiddles = table(x, {width, height}, [&](int64_t position) {
    return directed(roots[position / height * (position % height)], transform);
  });
  const Value matrices = reshape_to(x, {x.shape()[0], height, width, 2});
  const Value columns = fourier(transposed(matrices), {.length = height, .is_inverse = transform.is_inverse});
  return transposed(
      fourier(transposed(complex_product(columns, twiddles)), {width, false, transform.is_inverse, transform.scale}));
}

/// Bluestein's convolution, by transforms whose length is a power of two.
Value by_chirp(const Value& x, const FourierAttributes& transform) {
  const int64_t n = transform.length, padded = std::bit_ceil<uint64_t>(2 * n - 1);
  std::vector<Complex> phases;
  const Value chirp = table(x, {n}, [&](int64_t j) {
    if (phases.empty()) phases = chirp_of(n);  // once the table is known to fit
    return directed(phases[j], transform);
  });
  const Value filter = table(x, {padded}, [&](int64_t j) {
    const int64_t distance = std::min(j, padded - j);
    return distance < n ? std::conj(directed(phases[distance], transform)) : 0;
  });
  const Value spectrum = fourier(pad(complex_product(x, chirp), {0, 0, 0}, {0, padded - n, 0}), {.length = padded});
  const Value response = fourier(filter, {.length = padded, .scale = transform.scale / padded});
  const Value filtered = fourier(complex_product(spectrum, response), {.length = padded, .is_inverse = true});
  return complex_product(slice(filtered, 1, {0, n}), chirp);
}

Value transform_rows(const Value& x, const FourierAttributes& transform) {
  if (transform.length <= kLongestDense) return by_matmul(x, transform);
  if (transform.is_real) return as_complex(x, transform);
  auto factor = static_cast<int64_t>(std::sqrt(transform.length));
  while (transform.length % factor != 0) --factor;
  return factor > 1 ? by_factors(x, transform, factor) : by_chirp(x, transform);
}

/// Zeroes the imaginary parts that a real signal's spectrum cannot have.
Value as_real_spectrum(const Value& bins, const FourierAttributes& transform) {
  Graph& graph = bins.graph();
  return where(is_own_mirror(graph, transform) & equal(graph.iota({2}), 1), 0, bins);
}

Value by_rows(decltype(transform_rows) method, const Value& x, const FourierAttributes& transform) {
  const int64_t rows = transform.rows(x.shape());
  const Shape points = transform.reads_reals() ? Shape{rows, transform.length, 1} : Shape{rows, transform.bins(), 2};
  const Value operand = reshape_to(transform.gives_reals() ? as_real_spectrum(x, transform) : x, points);
  const Value result = reshape_to(method(operand, transform), transform.result_shape(x.shape()));
  return transform.reads_reals() ? as_real_spectrum(result, transform) : result;
}

}  // namespace

Value decomposed_fourier(const Value& x, const FourierAttributes& transform) {
  return by_rows(transform_rows, x, transform);
}

Value real_from_complex(const Value& x, const FourierAttributes& transform) {
  return by_rows(as_complex, x, transform);
}

}  // namespace cotan
