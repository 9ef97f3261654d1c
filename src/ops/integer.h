// Ops on integer codes that stand for the real numbers (code - zero) * scale.
//
//   Quantize          (x, scale, zero) -> round(x / scale) + zero, saturated, in the zero's type; QuantizeAttributes
//   Dequantize        (codes, scale, zero) -> (codes - zero) * scale, in the scale's type
//   DynamicQuantize   (x) -> codes u8, and the scale [] and zero u8[] that just hold all of x, and 0
//   IntegerMatMul     (a [..., M, K], b [..., K, N], a_zero, b_zero) -> (a - a_zero)(b - b_zero) in i32
//   IntegerConv       (x, w, x_zero, w_zero) -> conv(x - x_zero, w - w_zero) in i32; WindowAttributes, as for `Conv`
//
// A scale or a zero has the rank of its codes and broadcasts to them, and a zero has their type. The products take u8
// or i8 and are exact. Their zeros do not vary along what they sum, and a convolution's x has a single one.
//
// Codes have no derivative. `StraightThrough` (value, twin) lends them one: it has the value of its first operand and
// the derivative of its second. It is dropped when a graph is lowered, so a twin is computed only for derivatives.
#pragma once

#include "ops/op.h"

namespace cotan {

struct QuantizeAttributes {
  int lowest, highest;  ///< The codes that it saturates to, which may be fewer than their type holds.

  bool operator==(const QuantizeAttributes&) const = default;
};
std::string describe(const QuantizeAttributes& range);
/// All the values of an integer type of 8 or 16 bits.
QuantizeAttributes range_of(DType codes);

/// The builders broadcast scales and zeros as NumPy would. A null zero is 0.
struct Codes {
  Value codes, zero;
};

Value quantize_linear(const Value& x, const Value& scale, const Value& zero, const QuantizeAttributes& range);
Value dequantize_linear(const Codes& x, const Value& scale);
/// Gives the codes, the scale and the zero.
Values quantize_dynamically(const Value& x);

/// NumPy's matmul.
Value integer_matmul(const Codes& a, const Codes& b);
Value integer_conv(const Codes& x, const Codes& w, const WindowAttributes& window);

Value straight_through(const Value& value, const Value& twin);

}  // namespace cotan
