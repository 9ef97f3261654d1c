// The operands of an 8-bit product or convolution, and what becomes of its exact sums on the way out.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "backends/cpu/kernels/epilogue.h"

namespace cotan::cpu {

/// How bytes stand for numbers: number = scale (code - zero_point). The zero point is one of the codes.
struct ByteCoding {
  float scale = 1;
  int32_t zero_point = 0;
  bool is_signed = false;
};

struct ValueRange {
  float low = 0, high = 0;
};

/// XOR with 128 adds that much to a signed byte, or takes it from an unsigned one, and so changes its type.
constexpr uint8_t sign_flip(bool changes_type) { return changes_type ? 128 : 0; }
constexpr int32_t unsigned_zero_point(const ByteCoding& coding) {
  return coding.zero_point + sign_flip(coding.is_signed);
}
/// How far the least and the greatest code are from the zero point.
constexpr ValueRange steps_of(const ByteCoding& coding) {
  const auto zero_point = static_cast<float>(unsigned_zero_point(coding));
  return {-zero_point, 255 - zero_point};
}

/// Whether `a` and the weights are signed is part of a kernel's shape.
struct IntegerOperands {
  const void* a;
  int32_t a_zero_point = 0;
  const void* packed_weights;  // aligned to a cache line
  /// Bytes of the weights' own type: one for all with a stride of 0, or one for each column with 1. Null means zero.
  const void* weight_zero_points = nullptr;
  int64_t weight_zero_point_stride = 0;
};

enum class IntegerResult : uint8_t {
  Sums,    // i32, which wraps. Of the epilogue, only `integer_bias` and `on_block` apply
  Floats,  // f32
  Bytes,   // rounded half to even, and saturated
};

/// The steps apply in the order of the fields. Scales are multiplied together beforehand, so a value within a few ulps
/// of halfway between two codes may get either.
struct IntegerEpilogue {
  const int32_t* integer_bias = nullptr;  // for each column
  float scale = 1;
  const float* column_scales = nullptr;
  const float* bias = nullptr;  // for each column
  /// Quantizes and dequantizes.
  std::optional<ByteCoding> rounding;
  /// Laid out as the result is, and not overlapping it. It is f32 unless it has a coding.
  const void* residual = nullptr;
  std::optional<ByteCoding> residual_coding;
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();
  IntegerResult result = IntegerResult::Sums;
  ByteCoding result_coding;  // of `Bytes`
  /// As in `Epilogue`.
  FunctionRef<void(const ResultBlock& block, int worker)> on_block;
};

}  // namespace cotan::cpu
