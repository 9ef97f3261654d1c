// Converting elements between types, and walking them by strides.
#include "ir/elements.h"

#include <cmath>
#include <cstring>
#include <limits>

#include "ir/fail.h"
#include "ir/flat_numbers.h"
#include "ir/format.h"

namespace cotan {
namespace {

/// A 16-bit float: f16 has 5 bits of exponent, and bf16 has 8.
template <int kExponentBits>
struct Half {
  static constexpr int kMantissaBits = 15 - kExponentBits;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr int kInfinity = ((1 << kExponentBits) - 1) << kMantissaBits;
  static double power_of_two(int exponent) { return std::bit_cast<double>(uint64_t(1023 + exponent) << 52); }

  /// Rounds once, to nearest even. A carry out of the mantissa raises the exponent, up to infinity.
  static Half from(double value) {
    const auto wide = std::bit_cast<uint64_t>(value);
    const int sign = static_cast<int>(wide >> 48) & 0x8000;
    const int exponent = std::max(static_cast<int>(wide >> 52 & 0x7ff) - 1023, 1 - kBias);
    if (exponent > kBias) return {uint16_t(sign | kInfinity | (std::isnan(value) << (kMantissaBits - 1)))};
    const double units = std::fabs(value) * power_of_two(kMantissaBits - exponent) + 0x1p52;
    return {uint16_t(sign | (((exponent + kBias - 1) << kMantissaBits) + uint16_t(std::bit_cast<uint64_t>(units))))};
  }

  double widened() const {
    const int magnitude = bits & 0x7fff;
    const int exponent = std::max(magnitude >> kMantissaBits, 1);
    double value = (magnitude - ((exponent - 1) << kMantissaBits)) * power_of_two(exponent - kBias - kMantissaBits);
    if (magnitude >= kInfinity) value = magnitude == kInfinity ? HUGE_VAL : NAN;
    return bits & 0x8000 ? -value : value;
  }

  uint16_t bits;
};

/// A byte, since a file or a caller may hold any nonzero one for true.
struct Truth {
  template <class T>
  static Truth from(T value) {
    return {value != 0};
  }
  uint8_t widened() const { return byte != 0; }
  uint8_t byte;
};

template <class To, class From>
To convert_one(From value) {
  if constexpr (!Number<From>) {
    return convert_one<To>(value.widened());
  } else if constexpr (!Number<To>) {
    return To::from(value);
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    return std::isnan(value) ? 0 : static_cast<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

template <class Visitor>
void visit(DType dtype, Visitor visitor) {
  // NOLINTBEGIN(bugprone-branch-clone): the branches differ in type
  switch (dtype) {
    case DType::F32: return visitor(float{});
    case DType::F16: return visitor(Half<5>{});
    case DType::BF16: return visitor(Half<8>{});
    case DType::F64: return visitor(double{});
    case DType::Bool: return visitor(Truth{});
    case DType::I8: return visitor(int8_t{});
    case DType::I16: return visitor(int16_t{});
    case DType::I32: return visitor(int32_t{});
    case DType::I64: return visitor(int64_t{});
    case DType::U8: return visitor(uint8_t{});
    case DType::U16: return visitor(uint16_t{});
    case DType::U32: return visitor(uint32_t{});
    case DType::U64: return visitor(uint64_t{});
  }
  // NOLINTEND(bugprone-branch-clone)
}

template <class T>
T element_as(const Tensor& tensor, int64_t position) {
  T value{};
  convert(static_cast<const char*>(tensor.raw()) + position * size_of(tensor.dtype()), tensor.dtype(), &value,
          dtype_of<T>(), 1);
  return value;
}

}  // namespace

void convert(const void* from, DType from_type, void* to, DType to_type, int64_t count) {
  if (count == 0) return;
  if (from_type == to_type) {
    std::memmove(to, from, count * size_of(to_type));
    return;
  }
  visit(from_type, [&]<class From>(From) {
    visit(to_type, [&]<class To>(To) {
      std::transform(static_cast<const From*>(from), static_cast<const From*>(from) + count, static_cast<To*>(to),
                     [](From value) { return convert_one<To>(value); });
    });
  });
}

bool fits(Scalar value, DType dtype) {
  if (is_float(dtype)) return true;
  const int bits = dtype == DType::Bool ? 1 : 8 * static_cast<int>(size_of(dtype)) - is_signed_integer(dtype);
  const auto number = value.as<double>();
  if (number < 0 && !is_signed_integer(dtype)) return false;
  if (value.dtype() == DType::F64) {
    return number == std::trunc(number) && number >= -std::ldexp(1.0, bits) && number < std::ldexp(1.0, bits);
  }
  const uint64_t magnitude = number < 0 ? ~value.as<uint64_t>() : value.as<uint64_t>();
  return static_cast<int>(std::bit_width(magnitude)) <= bits;
}

Scalar element(const Tensor& tensor, int64_t position) {
  if (is_float(tensor.dtype())) return element_as<double>(tensor, position);
  if (is_signed_integer(tensor.dtype())) return element_as<int64_t>(tensor, position);
  return element_as<uint64_t>(tensor, position);
}

Tensor conform(const TensorArg& given, const TensorType& declared, const char* role, std::string_view name,
               bool widen) {
  const Tensor& tensor = given.tensor;
  require(bool(tensor), "{} \"{}\" was given a null tensor", role, name);
  if (!given.is_flat) {
    const bool widens = widen && is_float(tensor.dtype()) && declared.dtype == DType::F64;
    require(tensor.shape() == declared.shape && (tensor.dtype() == declared.dtype || widens),
            "{} \"{}\" must be {}, but was given {}", role, name, declared, tensor.type());
    return tensor.cast(declared.dtype);
  }
  require(!has_shape(given) || tensor.shape() == declared.shape, "{} \"{}\" must be {}, but was given {}", role, name,
          declared, tensor.shape());
  require(tensor.element_count() == declared.shape.element_count(),
          "{} \"{}\" is {}, which takes {} numbers, but was given {}", role, name, declared,
          declared.shape.element_count(), tensor.element_count());
  if (tensor.dtype() != declared.dtype && !is_float(declared.dtype)) {
    for (int64_t i = 0; i < tensor.element_count(); ++i) {
      const Scalar value = element(tensor, i);
      require(fits(value, declared.dtype), "{} \"{}\" is {}, which cannot hold {}", role, name, declared, value);
    }
  }
  return tensor.cast(declared.dtype).reshape(declared.shape);
}

Ints strides_of(const Shape& shape) {
  Ints strides(shape.rank(), 1);
  for (int axis = shape.rank() - 1; axis > 0; --axis) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

Ints strided_offsets(const Shape& shape, const Ints& strides, int64_t offset) {
  Ints offsets(shape.element_count(), offset);
  if (offsets.empty()) return offsets;
  int64_t filled = 1;  // the block of the axes done so far is repeated along the next one out
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    const int64_t end = filled * shape[axis], stride = strides[axis];
    for (int64_t i = filled; i < end; ++i) offsets[i] = offsets[i - filled] + stride;
    filled = end;
  }
  return offsets;
}

AxisSplit split_at(const Shape& shape, int64_t axis) {
  AxisSplit sizes{1, shape[axis], 1};
  for (int other = 0; other < shape.rank(); ++other) {
    if (other != axis) (other < axis ? sizes.outer : sizes.inner) *= shape[other];
  }
  return sizes;
}

}  // namespace cotan
