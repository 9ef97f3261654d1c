// Converting elements between types, and walking them by strides.
#pragma once

#include "cotan/tensor.h"

namespace cotan {

/// The `cast` op on plain memory. It allocates nothing.
void convert(const void* from, DType from_type, void* to, DType to_type, int64_t count);

/// Whether an element of that type holds the value. Floats may round; integers may not.
bool fits(Scalar value, DType dtype);

/// The element at a row-major position of a host tensor.
Scalar element(const Tensor& tensor, int64_t position);

/// Gives a feed or parameter its declared type, or throws. `role` is "input" or "parameter".
/// With `widen`, a float tensor is accepted for f64.
Tensor conform(const TensorArg& given, const TensorType& declared, const char* role, std::string_view name,
               bool widen = false);

/// Row-major strides, in elements.
Ints strides_of(const Shape& shape);

/// For each position of `shape` in row-major order: `offset`, plus the position's coordinates times `strides`.
Ints strided_offsets(const Shape& shape, const Ints& strides, int64_t offset = 0);

/// The sizes before an axis, along it and after it, each as one number.
struct AxisSplit {
  int64_t outer, length, inner;
};
AxisSplit split_at(const Shape& shape, int64_t axis);

}  // namespace cotan
