// The table of formats, and moving codes between a file's bytes and a tensor.
#include "formats/onnx/number_formats.h"

#include <cmath>

#include "ir/stowage.h"

namespace cotan::onnx {
namespace {

using Kind = NumberFormat::Kind;

// clang-format off
constexpr NumberFormat kFormats[] = {
    {.type = ElementType::Int2,           .kind = Kind::Integer,  .dtype = DType::I8,   .bits = 2},
    {.type = ElementType::Uint2,          .kind = Kind::Integer,  .dtype = DType::U8,   .bits = 2},
    {.type = ElementType::Int4,           .kind = Kind::Integer,  .dtype = DType::I8,   .bits = 4},
    {.type = ElementType::Uint4,          .kind = Kind::Integer,  .dtype = DType::U8,   .bits = 4},
    {.type = ElementType::Float4E2M1,     .kind = Kind::Finite,   .dtype = DType::F32,  .bits = 4,  .mantissa_bits = 1,  .bias = 1},
    {.type = ElementType::Float6E2M3,     .kind = Kind::Finite,   .dtype = DType::F32,  .bits = 6,  .mantissa_bits = 3,  .bias = 1},
    {.type = ElementType::Float6E3M2,     .kind = Kind::Finite,   .dtype = DType::F32,  .bits = 6,  .mantissa_bits = 2,  .bias = 3},
    {.type = ElementType::Float8E4M3FN,   .kind = Kind::TopNan,   .dtype = DType::F32,  .bits = 8,  .mantissa_bits = 3,  .bias = 7},
    {.type = ElementType::Float8E4M3FNUZ, .kind = Kind::ZeroNan,  .dtype = DType::F32,  .bits = 8,  .mantissa_bits = 3,  .bias = 8},
    {.type = ElementType::Float8E5M2,     .kind = Kind::Ieee,     .dtype = DType::F32,  .bits = 8,  .mantissa_bits = 2,  .bias = 15},
    {.type = ElementType::Float8E5M2FNUZ, .kind = Kind::ZeroNan,  .dtype = DType::F32,  .bits = 8,  .mantissa_bits = 2,  .bias = 16},
    {.type = ElementType::Float8E8M0,     .kind = Kind::Exponent, .dtype = DType::F32,  .bits = 8,  .mantissa_bits = 0,  .bias = 127},
    {.type = ElementType::Float16,        .kind = Kind::Ieee,     .dtype = DType::F16,  .bits = 16, .mantissa_bits = 10, .bias = 15},
    {.type = ElementType::Bfloat16,       .kind = Kind::Ieee,     .dtype = DType::BF16, .bits = 16, .mantissa_bits = 7,  .bias = 127},
    {.type = ElementType::Float,          .kind = Kind::Ieee,     .dtype = DType::F32,  .bits = 32, .mantissa_bits = 23, .bias = 127},
    {.type = ElementType::Double,         .kind = Kind::Ieee,     .dtype = DType::F64,  .bits = 64, .mantissa_bits = 52, .bias = 1023},
};
// clang-format on

}  // namespace

double NumberFormat::lowest() const {
  if (is_integer()) return is_signed_integer(dtype) ? -(1 << (bits - 1)) : 0;
  return kind == Kind::Exponent ? std::ldexp(1, -bias) : -highest();
}

double NumberFormat::highest() const {
  if (is_integer()) return lowest() + (1 << bits) - 1;
  const int64_t one = int64_t{1} << mantissa_bits;
  int64_t code = magnitudes();
  if (kind == Kind::Ieee) code -= one;
  if (kind == Kind::TopNan || kind == Kind::Exponent) code -= 1;
  return std::ldexp(one + code % one, static_cast<int>(code / one) - bias - mantissa_bits);
}

const NumberFormat* find_format(ElementType type) {
  const auto* found = std::ranges::find(kFormats, type, &NumberFormat::type);
  return found == std::end(kFormats) ? nullptr : found;
}

const NumberFormat* find_narrow_format(ElementType type) { return to_dtype(type) ? nullptr : find_format(type); }

std::optional<DType> value_dtype(ElementType type) {
  const NumberFormat* format = find_format(type);
  return format ? format->dtype : to_dtype(type);
}

TensorType holder_of(const NumberFormat& format, const Shape& shape) {
  if (format.bits == 8) return {shape, DType::U8};
  const int per_byte = 8 / format.bits;
  if (8 % format.bits != 0 || shape.rank() == 0 || shape[-1] % per_byte != 0) return {shape, DType::I8};
  return {shape.with(-1, shape[-1] / per_byte), DType::U8};
}

Shape stated_shape(const StoredTensor& tensor) {
  const auto& [shape, dtype] = tensor.value.type();
  const NumberFormat* format = find_narrow_format(tensor.type);
  return format && format->bits < 8 && dtype == DType::U8 ? shape.with(-1, shape[-1] * (8 / format->bits)) : shape;
}

Tensor spread_codes(std::span<const uint8_t> bytes, int stride, const NumberFormat& format, const Shape& shape) {
  Tensor result = Tensor::empty(shape, DType::I8);
  const int sign = is_signed_integer(format.dtype) ? 1 << (format.bits - 1) : 0;
  size_t bit = 0;
  for (int8_t& element : result.mutable_data<int8_t>()) {
    const size_t byte = bit / 8;
    const int window = bytes[byte] | (byte + 1 < bytes.size() ? bytes[byte + 1] << 8 : 0);
    const int code = window >> bit % 8 & ((1 << format.bits) - 1);
    element = static_cast<int8_t>((code ^ sign) - sign);
    bit += stride;
  }
  return result;
}

Tensor file_form(ElementType type, const Tensor& held) {
  const NumberFormat* format = find_narrow_format(type);
  if (!format || held.dtype() == DType::U8) return held;
  const Tensor present = Stowage::lease(held);
  std::vector<uint8_t> bytes((held.element_count() * format->bits + 7) / 8);
  size_t bit = 0;
  for (const int8_t element : present.data<int8_t>()) {
    const int window = (element & ((1 << format->bits) - 1)) << bit % 8;
    bytes[bit / 8] |= window & 0xFF;
    if (window > 0xFF) bytes[bit / 8 + 1] |= window >> 8;
    bit += format->bits;
  }
  return {bytes, {std::ssize(bytes)}};
}

}  // namespace cotan::onnx
