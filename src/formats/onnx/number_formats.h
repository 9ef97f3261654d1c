// The bits of ONNX's floats, and of its integers of less than a byte. A format is one row of a table.
//
// A narrow type is one of these that is no `DType`. It has two forms:
//
//   as a value      The numbers that it stands for: f32, or i8 or u8. That is exact, and every op can take it.
//   when stored     Where each row is whole bytes, those as the file has them: u8, with a shorter last axis, and the
//                   first code of a byte in its low bits. Otherwise an i8 for each code.
#pragma once

#include "formats/onnx/model.h"

namespace cotan::onnx {

struct NumberFormat {
  enum class Kind {
    Integer,
    Finite,    ///< Every code is a number.
    Ieee,      ///< The top exponent is for infinity and NaN.
    TopNan,    ///< Only the top magnitude is NaN.
    ZeroNan,   ///< Only the code of -0 is NaN.
    Exponent,  ///< Powers of two: no sign, no mantissa and no zero. The top code is NaN.
  };

  ElementType type;
  Kind kind;
  DType dtype;  ///< Of its values.
  int bits;
  int mantissa_bits = 0, bias = 0;

  bool is_integer() const { return kind == Kind::Integer; }
  /// The mask of a float's exponent and mantissa.
  int64_t magnitudes() const { return kind == Kind::Exponent ? 0xFF : INT64_MAX >> (64 - bits); }
  /// The range of its finite numbers.
  double lowest() const;
  double highest() const;
};

/// Null for any other type.
const NumberFormat* find_format(ElementType type);
/// Null for a type that is a `DType` too.
const NumberFormat* find_narrow_format(ElementType type);
inline bool is_narrow(ElementType type) { return find_narrow_format(type) != nullptr; }
/// As `to_dtype`, and for a narrow type that of its values.
std::optional<DType> value_dtype(ElementType type);

/// The tensor that holds stored codes of that shape.
TensorType holder_of(const NumberFormat& format, const Shape& shape);
/// The shape that the file states.
Shape stated_shape(const StoredTensor& tensor);

/// An i8 for each code of a file's bytes, which run on from row to row at `stride` bits for each.
Tensor spread_codes(std::span<const uint8_t> bytes, int stride, const NumberFormat& format, const Shape& shape);
/// A host tensor's bytes as a file has them.
Tensor file_form(ElementType type, const Tensor& held);

}  // namespace cotan::onnx
