// Rounding to a format, and going between its numbers and its bits. No op reads the bits of a float, so all this is
// arithmetic that is exact on every device.
#pragma once

#include "formats/onnx/number_formats.h"
#include "ops/building.h"

namespace cotan::onnx {

struct Rounding {
  enum class Direction { Up, Down, Nearest };

  bool saturates = true;  ///< Otherwise what is too large becomes infinity, or else NaN, if the format has one.
  bool saturates_infinity = true;
  Direction direction = Direction::Up;  ///< Only for powers of two. All others go to the nearest, and a tie to even.
};

/// Numbers of any type as values of a narrow format. For floats, gradients pass straight through within the range.
Value round_to(const NumberFormat& format, const Value& x, const Rounding& rounding = {});

/// The code of each value, as i32, or i64 for 64 bits. Every NaN gets the same one.
Value to_bits(const NumberFormat& format, const Value& x);
/// The values for integers that have the codes in their low bits.
Value from_bits(const NumberFormat& format, const Value& bits);

/// The values of a stored tensor of a narrow format.
Value unpack(const NumberFormat& format, const Value& held);

}  // namespace cotan::onnx
