// The output layer with its cross-entropy, and what its lowering shares with those of the products.
#pragma once

#include "backends/cpu/kernels/code_panels.h"
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/lowering.h"
#include "ops/linear_cross_entropy.h"

namespace cotan::cpu {

std::vector<Lowering> linear_cross_entropy_lowerings();

/// The node as a step that reads these in place of its float weights: the same in 16 bits, or their packed transpose.
Values emit_output_layer(const Application& op, const Value& weights, MatrixLayout layout);

// From quantized_weights.cpp.

/// `dtypes` are the stored operands'.
std::shared_ptr<const CodePanels> panels_of(const QuantizedAttributes& quantized, int64_t rows,
                                            std::span<const DType> dtypes);
std::shared_ptr<const CodePanels> panels_of(const QuantizedMatrix& w);
/// The step that packs a frozen matrix.
Value emit_panels(const QuantizedMatrix& w, const std::shared_ptr<const CodePanels>& panels);

}  // namespace cotan::cpu
