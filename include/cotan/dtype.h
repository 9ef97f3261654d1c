// Element types, and a number that can take any of them.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>

#include "cotan/error.h"

namespace COTAN_PUBLIC cotan {

enum class DType : uint8_t { F32, F16, BF16, F64, Bool, I8, I16, I32, I64, U8, U16, U32, U64 };

constexpr bool is_float(DType dtype) { return dtype <= DType::F64; }
constexpr bool is_integer(DType dtype) { return dtype >= DType::I8; }
constexpr bool is_signed_integer(DType dtype) { return dtype >= DType::I8 && dtype <= DType::I64; }

/// Bytes per element.
constexpr size_t size_of(DType dtype) {
  constexpr size_t kSizes[] = {4, 2, 2, 8, 1, 1, 2, 4, 8, 1, 2, 4, 8};
  return kSizes[static_cast<int>(dtype)];
}

/// "f32", "bool", "u8" and so on.
std::string to_string(DType dtype);

template <class T>
concept Number = std::is_arithmetic_v<T> && sizeof(T) <= 8;

template <Number T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<std::remove_cv_t<T>, bool>) return DType::Bool;
  if constexpr (std::is_floating_point_v<T>) return sizeof(T) == 4 ? DType::F32 : DType::F64;
  const DType narrowest = std::is_signed_v<T> ? DType::I8 : DType::U8;
  return static_cast<DType>(static_cast<int>(narrowest) + std::countr_zero(sizeof(T)));
}

/// Any C++ number, held exactly until a tensor's type is known.
class Scalar {
 public:
  constexpr Scalar() = default;
  template <Number T>
  constexpr Scalar(T value)
      : dtype_(std::is_floating_point_v<T> ? DType::F64 : (std::is_signed_v<T> ? DType::I64 : DType::U64)) {
    if constexpr (std::is_floating_point_v<T>) {
      bits_ = std::bit_cast<uint64_t>(static_cast<double>(value));
    } else {
      bits_ = static_cast<uint64_t>(value);
    }
  }

  /// F64, I64 or U64.
  constexpr DType dtype() const { return dtype_; }

  /// Converts as `static_cast` does.
  template <Number T>
  constexpr T as() const {
    if (dtype_ == DType::F64) return static_cast<T>(std::bit_cast<double>(bits_));
    return dtype_ == DType::I64 ? static_cast<T>(static_cast<int64_t>(bits_)) : static_cast<T>(bits_);
  }

 private:
  DType dtype_ = DType::I64;
  uint64_t bits_ = 0;
};

std::string to_string(Scalar value);

}  // namespace cotan
