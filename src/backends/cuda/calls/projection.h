// Products of a few rows with matrices that are read once, which is how a model generates a token. Starting a kernel
// takes as long as reading some megabytes, so one kernel does all that lies between two exchanges among processors.
//
//   (x [M, K], [gamma [K]], each matrix's stored operands) -> the products side by side, [M, all their N]
//
// A matrix is one operand of floats [N, K], or those of ops/quantized.h. All are stored in the same way.
#pragma once

#include "backends/cuda/site.h"
#include "ops/quantized.h"

namespace cotan::cuda {

/// Of the `BackendOp`.
struct ProjectionAttributes {
  int64_t matrices = 1;
  std::optional<QuantizedAttributes> quantized;
  std::optional<double> eps;       ///< With this, x first goes through an RMS norm.
  std::optional<Activation> gate;  ///< With this there are two matrices, and the result is gate(first) * second.
};
std::string describe(const ProjectionAttributes& projection);

inline constexpr size_t kMostProjectedMatrices = 3;

/// Whether the kernel suits this x and a matrix that is stored so.
bool can_project(const CardFacts& card, const TensorType& x, const Types& stored,
                 const std::optional<QuantizedAttributes>& quantized);
bool can_gate(Activation kind);

/// It also runs the step's epilogue.
void lower_projection(Site& site);

}  // namespace cotan::cuda
