// What the standard's Gemm shares with ONNX Runtime's fused matmul.
#pragma once

#include "formats/onnx/import/call.h"

namespace cotan::onnx {

/// `factor` times the product, which need not fit the operands' type until it is scaled.
Value scaled_matmul(const Value& a, const Value& b, double factor);

}  // namespace cotan::onnx
