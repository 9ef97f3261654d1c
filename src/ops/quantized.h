// Ops on a matrix W [N, K] that is stored in a few bits for each weight. Its `stored` operands are as a file has them:
//
//   in GGUF's blocks     (bytes u8[N, bytes in a row])
//   in ONNX's groups     (codes u8[N, G * group * bits / 8], scales float[N, G], [zeros u8, i8 or float [N, G]])
//
//   DecodeWeights             (stored...) -> W, in the float type that the node states
//   QuantizedMatMul           (x [M, K], stored...) -> x W^T [M, N]
//   QuantizedMatMulBackward   (dy [M, N], stored...) -> dy W [M, K]
//   QuantizedGather           (indices i32 or i64 [M], stored...) -> those rows of W, in the type that the node states
//
// All have `QuantizedAttributes`.
#pragma once

#include "ops/block_formats.h"
#include "ops/op.h"

namespace cotan {

struct QuantizedAttributes {
  Coding coding;
  int64_t depth;  ///< K.
  /// For `QuantizedMatMul`: a device may round each block of x to so many bits, 8 or 16. At 32, or in f64, it may not.
  int activation_bits = 8;
};
std::string describe(const QuantizedAttributes& quantized);

/// The operands and attributes of such a matrix.
struct QuantizedMatrix {
  Values stored;
  QuantizedAttributes attributes;

  int64_t rows() const { return stored[0].shape()[0]; }
  int64_t depth() const { return attributes.depth; }
};
/// The matrix that one of the four ops reads.
QuantizedMatrix matrix_of(const Application& op);

Value decode(const QuantizedMatrix& w, DType dtype);
/// x [..., K] -> [..., N].
Value quantized_matmul(const Value& x, const QuantizedMatrix& w);
/// indices [...] -> [..., K]. Negative ones count from the end.
Value quantized_gather(const QuantizedMatrix& w, const Value& indices, DType dtype);

/// Takes from each product in the graph its leave to round x. Whatever differentiates or scores a graph calls this.
void forbid_rounding(Graph& graph);

/// The decomposition of `DecodeWeights`, in f32, or in f64 for such scales.
Value spell_decoding(const QuantizedMatrix& w);
/// For a matrix in groups: the cotangents of the stored operands that are floats, from that of W.
Values stored_cotangents(const QuantizedMatrix& w, const Value& cotangent);

/// The numbers of `bits` bits in the bytes of the last axis, as i32.
Value unpack_bits(const Value& bytes, int bits, bool highest_first = false);

}  // namespace cotan
