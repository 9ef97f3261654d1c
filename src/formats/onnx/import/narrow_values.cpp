// A float is a whole significand times a power of two. A search finds that power, and a table gives it back.
#include "formats/onnx/import/narrow_values.h"

#include <cmath>

#include "ops/integer.h"
#include "ops/quantized.h"

namespace cotan::onnx {
namespace {

using Kind = NumberFormat::Kind;

DType code_type(const NumberFormat& format) { return format.bits == 64 ? DType::I64 : DType::I32; }
int64_t mantissas(const NumberFormat& format) { return (int64_t{1} << format.mantissa_bits) - 1; }

/// In f32, or in f64 if they are, so that nothing is rounded twice.
Value as_wide_floats(const Value& x) { return x.dtype() == DType::F64 ? x : cast(x, DType::F32); }

struct Binade {
  Value start;   ///< A power of two.
  Value number;  ///< Counted from the format's lowest normal one.
};

/// Where each size lies. One below the format's normal numbers counts as in their first binade.
Binade binade_of(const NumberFormat& format, const Value& sizes) {
  Binade found{full_like(sizes, std::ldexp(1, 1 - format.bias)), zeros(sizes.graph(), {{}, code_type(format)})};
  const auto exponents = static_cast<uint64_t>(format.magnitudes() >> format.mantissa_bits);
  for (auto stride = static_cast<int>(std::bit_floor(exponents)); stride > 0; stride /= 2) {
    // The longest stride's factor is too large for the type.
    const Value next = found.start * std::ldexp(1, stride / 2) * std::ldexp(1, stride - stride / 2);
    const Value reaches = sizes >= next;
    found = {where(reaches, next, found.start), where(reaches, found.number + stride, found.number)};
  }
  return found;
}

/// The standard leaves open what becomes of a float that is out of range. Its cases have 0.
Value round_to_integer(const NumberFormat& format, const Value& x) {
  if (!is_float(x.dtype())) return from_bits(format, x);
  const Value whole = round(as_wide_floats(x));
  return cast(where((whole >= format.lowest()) & (whole <= format.highest()), whole, 0), format.dtype);
}

Value round_to_power(const NumberFormat& format, const Value& x, const Rounding& rounding) {
  const Value size = abs(x), least = full_like(size, format.lowest());
  const Value below = where(size < least * 2, least, binade_of(format, size).start);
  Value power = below;
  if (rounding.direction == Rounding::Direction::Up) power = where(size > below, below * 2, below);
  if (rounding.direction == Rounding::Direction::Nearest) power = where(size >= below * 1.5, below * 2, below);
  if (rounding.saturates) return where(is_nan(size), NAN, minimum(power, format.highest()));
  return where((size >= least) & (size <= format.highest()), power, NAN);
}

/// What a number becomes that is too large even when it has been rounded.
Value overflowed(const NumberFormat& format, const Value& x, const Rounding& rounding) {
  Value limit = where(x < 0, full_like(x, format.lowest()), format.highest());
  if (format.kind == Kind::Finite) return limit;
  if (!rounding.saturates) return format.kind == Kind::Ieee ? x * INFINITY : full_like(x, NAN);
  return where(rounding.saturates_infinity ? is_nan(x) : ~is_finite(x), NAN, limit);
}

Value round_to_float(const NumberFormat& format, const Value& x, const Rounding& rounding) {
  const Value step = binade_of(format, abs(x)).start * std::ldexp(1, -format.mantissa_bits);
  Value nearest = round(x / step) * step;
  if (format.kind == Kind::ZeroNan) nearest = where(equal(nearest, 0), 0, nearest);
  return where(abs(nearest) <= format.highest(), nearest, overflowed(format, x, rounding));
}

/// The code of a NaN, where the format has one.
int64_t nan_code(const NumberFormat& format) {
  if (format.kind == Kind::Ieee) return format.magnitudes() - mantissas(format) / 2;  // the quiet one
  return format.kind == Kind::ZeroNan ? format.magnitudes() + 1 : format.magnitudes();
}

Value is_nan_code(const NumberFormat& format, const Value& magnitude, const Value& is_negative) {
  switch (format.kind) {
    case Kind::Ieee: return magnitude > format.magnitudes() - mantissas(format);
    case Kind::ZeroNan: return is_negative & equal(magnitude, 0);
    default: return equal(magnitude, format.magnitudes());
  }
}

/// What a significand of 1 stands for under each exponent.
Value powers_of(const NumberFormat& format, Graph& graph) {
  std::vector<double> powers((format.magnitudes() >> format.mantissa_bits) + 1);
  const int lowest = format.kind == Kind::Exponent ? 0 : 1;  // subnormal numbers share the power above theirs
  for (int field = 0; field < std::ssize(powers); ++field)
    powers[field] = std::ldexp(1, std::max(field, lowest) - format.bias);
  if (format.kind == Kind::Ieee) powers.back() = INFINITY;
  return graph.constant(Tensor(powers, {std::ssize(powers)}).cast(accumulator_type(format.dtype)));
}

}  // namespace

Value round_to(const NumberFormat& format, const Value& x, const Rounding& rounding) {
  if (format.is_integer()) return round_to_integer(format, x);
  const Value wide = as_wide_floats(x), fixed = stop_gradient(wide);
  const auto round = format.kind == Kind::Exponent ? round_to_power : round_to_float;
  const Value twin = where(abs(fixed) <= format.highest(), wide, 0);
  return straight_through(cast(round(format, fixed, rounding), DType::F32), cast(twin, DType::F32));
}

Value to_bits(const NumberFormat& format, const Value& x) {
  const DType dtype = code_type(format);
  if (format.is_integer()) return cast(x, dtype) & ((1 << format.bits) - 1);
  const Value wide = widen(stop_gradient(x)), size = abs(wide);
  const Binade binade = binade_of(format, size);
  // The leading one of a normal significand carries into the exponent.
  const Value significand = cast(size / binade.start * std::ldexp(1, format.mantissa_bits), dtype);
  Value code = (binade.number << format.mantissa_bits) + significand;
  if (format.kind == Kind::Ieee) code = where(is_finite(size), code, format.magnitudes() - mantissas(format));
  const Value is_negative = where(equal(wide, 0), reciprocal(wide), wide) < 0;
  code = code | cast(is_negative, dtype) << (format.bits - 1);
  return where(is_nan(wide), nan_code(format), code);
}

Value from_bits(const NumberFormat& format, const Value& bits) {
  const Value code = cast(bits, code_type(format));
  if (format.is_integer()) {
    const int sign = -static_cast<int>(format.lowest());
    return cast(((code & ((1 << format.bits) - 1)) ^ sign) - sign, format.dtype);
  }
  const Value magnitude = code & format.magnitudes(), exponent = magnitude >> format.mantissa_bits;
  const Value is_negative = equal(code >> (format.bits - 1) & 1, 1);
  Value number = gather(powers_of(format, bits.graph()), exponent);
  if (format.kind != Kind::Exponent) {
    const Value significand =
        where(equal(exponent, 0), magnitude, (code & mantissas(format)) + (mantissas(format) + 1));
    const Value size = cast(significand, number.dtype()) * std::ldexp(1, -format.mantissa_bits) * number;
    number = where(is_negative, -size, size);
  }
  if (format.kind != Kind::Finite) number = where(is_nan_code(format, magnitude, is_negative), NAN, number);
  return cast(number, format.dtype);
}

Value unpack(const NumberFormat& format, const Value& held) {
  if (held.dtype() == DType::U8) return from_bits(format, unpack_bits(held, format.bits));
  return format.is_integer() ? cast(held, format.dtype) : from_bits(format, held);
}

}  // namespace cotan::onnx
