// Encoding float weights in ONNX's groups. The encoder of GGUF's blocks is `quantize` in cotan/quantized.h.
#pragma once

#include "ops/quantized.h"

namespace cotan {

struct GroupTypes {
  DType scales = DType::F32;
  DType zeros = DType::U8;  ///< For a coding without a `zero`. An integer one is in the range of the codes.
};

/// The `stored` operands of ops/quantized.h for a matrix [N, K] of finite floats: codes, scales, and any zeros.
/// A scale may be negative. The codes past the end of a row stand for zero.
std::vector<Tensor> quantize(const Tensor& weights, const GroupCoding& coding, const GroupTypes& types = {});

}  // namespace cotan
