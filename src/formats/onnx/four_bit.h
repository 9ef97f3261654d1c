// How a `StoredTensor` holds four-bit integers. Where each row is whole bytes they stay in pairs, as the file has them:
// u8, with half the last axis, and the first of a pair in the low bits. Otherwise they take an i8 each.
#pragma once

#include "formats/onnx/model.h"

namespace cotan::onnx {

inline bool is_four_bit(ElementType type) { return type == ElementType::Int4 || type == ElementType::Uint4; }

inline bool is_in_pairs(ElementType type, DType held_as) { return is_four_bit(type) && held_as == DType::U8; }

/// The type that holds four-bit integers of that shape.
inline TensorType four_bit_holder(const Shape& shape) {
  if (shape.rank() == 0 || shape[-1] % 2 != 0) return {shape, DType::I8};
  return {shape.with(-1, shape[-1] / 2), DType::U8};
}

/// The shape that the file states.
inline Shape stated_shape(const StoredTensor& tensor) {
  const Shape& held = tensor.value.shape();
  return is_in_pairs(tensor.type, tensor.value.dtype()) ? held.with(-1, 2 * held[-1]) : held;
}

}  // namespace cotan::onnx
