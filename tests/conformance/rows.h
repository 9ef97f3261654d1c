// What the rows of the conformance table are written with. Sizes are odd, so that vectors and tiles leave tails.
// A new row also needs its twin in tests/python/jax_twins.py, or in a file beside that.
#pragma once

#include "conformance/table.h"

namespace cotan::conformance {

using Cases = std::vector<Case>;
using X = const Values&;

Cases array_rows();
Cases fourier_rows();
Cases layer_rows();
Cases linalg_rows();
Cases numerics_rows();
Cases quantized_rows();

inline Data normal(const Shape& shape) { return {shape}; }
inline Data between(const Shape& shape, double low, double high) { return {shape, DType::F32, low, high}; }
inline Data positive(const Shape& shape) { return between(shape, 0.5, 2); }
inline Data integers(const Shape& shape, double low, double high, DType dtype = DType::I64) {
  return {shape, dtype, low, high};
}
inline Data flags(const Shape& shape) { return integers(shape, 0, 2, DType::Bool); }
inline Data key() { return integers({2}, 0, 4e9, DType::U32); }

/// The elements of all that are not null, as one vector of the first one's type.
Value joined(const Values& parts);
Cases chained(std::initializer_list<Cases> families);
/// Marks each row `is_composed`.
Cases composed(Cases rows);

}  // namespace cotan::conformance
