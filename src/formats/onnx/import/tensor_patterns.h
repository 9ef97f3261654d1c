// Recognising, from their values alone, float tensors that were computed by a formula or copied rather than learnt.
// Each test gives up at the first element that does not fit, so real weights cost next to nothing.
#pragma once

#include <optional>

#include "cotan/tensor.h"

namespace cotan::onnx {

double element_at(const Tensor& tensor, int64_t position);
/// How many axes are longer than 1.
int long_axes(const Tensor& tensor);

bool is_uniform(const Tensor& tensor);
bool is_all(const Tensor& tensor, double value);
bool is_nowhere_negative(const Tensor& tensor);

/// The one value that a tensor has beside its zeros. Nothing unless it has both, and no third.
std::optional<double> value_beside_zeros(const Tensor& tensor);
/// Zeros mixed with one other value: 1 to multiply by, or a large negative number to add.
bool is_mask(const Tensor& tensor);
/// Whether a matrix, or each of a stack, has only zeros off its diagonal.
bool is_diagonal(const Tensor& tensor);

/// Sines or cosines of positions at several frequencies, along any axis, as in rotary and sinusoidal tables.
bool is_sinusoid_table(const Tensor& tensor);
/// Matrices whose entries depend on a distance alone: constant along each diagonal, or symmetric about a constant one.
bool is_distance_table(const Tensor& tensor);
/// Coordinates of a grid: evenly spaced along every axis, and constant along one.
bool is_grid(const Tensor& tensor);
/// Evenly spaced along some axis, or a geometric series, as positions, frequencies and ALiBi's slopes are.
bool is_series(const Tensor& tensor);
/// A vector that is evenly spaced from end to end.
bool is_evenly_spaced(const Tensor& tensor);
/// Whole numbers, or whole multiples of pi, as the frequencies of a Fourier series are.
bool are_harmonics(const Tensor& tensor);

/// Whether a formula is likelier to have given the number than training: it is whole or a whole's reciprocal, it has a
/// mathematical constant in it, or an activation is defined with it.
bool is_familiar(double number);
/// Whether it has at most four decimals, as a number has that somebody typed.
bool is_short_decimal(double number);
/// An irrational square or fourth root of a whole number, or its reciprocal.
bool is_root_of_size(double number);

/// A hash of a sample of the elements, which a copy shares, also if it is a transposed matrix.
uint64_t sample_hash(const Tensor& tensor);
/// Whether two matrices, but for axes of size 1, are each other's transposes bit for bit.
bool are_transposes(const Tensor& a, const Tensor& b);

}  // namespace cotan::onnx
