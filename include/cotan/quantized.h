// Weights that are stored in a few bits each, and the ops that use them as they are.
#pragma once

#include "cotan/graph.h"

namespace COTAN_PUBLIC cotan {

/// GGUF's ways of storing a row of floats: in blocks of 32 or 256, each with its own scales.
/// A quantized tensor is its bytes: u8, with the floats' shape but for the last axis, which counts a row's bytes.
enum class BlockFormat : uint8_t { Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS };

/// "q4_0", "iq4_nl" and so on.
std::string to_string(BlockFormat format);

/// The bytes for finite floats, whose last axis must be whole blocks.
Tensor quantize(const Tensor& weights, BlockFormat format);
/// The f32 numbers that the bytes stand for.
Tensor dequantize(const Tensor& bytes, BlockFormat format);
Value dequantize(const Value& bytes, BlockFormat format, DType dtype = DType::F32);

/// x [..., K] times the transpose of the [N, K] matrix that the bytes stand for, with a gradient by x.
/// A device may round x to 8 bits in each block, but not in training or under `PrecisionPolicy::F64`.
Value quantized_matmul(const Value& x, const Value& bytes, BlockFormat format);
/// Those rows of the matrix that the bytes stand for, as an embedding takes them.
Value quantized_gather(const Value& bytes, const Value& indices, BlockFormat format, DType dtype = DType::F32);

}  // namespace cotan
