// The backward pass of h = silu(g) * u between layers with low-rank updates, in one pass over the wide values [R, C].
//
//   (dh, g, u,  B of g, B of u [C, r],  T of dg, T of du, T of h [R, r])
//     -> dg, du,  dg B, du B [R, r],  T^T dg, T^T du, T^T h [r, C] or transposed
#pragma once

#include "backends/cuda/site.h"

namespace cotan::cuda {

/// Of the `BackendOp`.
struct AdaptedGateAttributes {};
std::string describe(const AdaptedGateAttributes& gate);

inline constexpr size_t kWideGateOperands = 3;

/// Whether the kernel can do this, and sooner than products of their own.
bool gains_from_adapted_gate(const CardFacts& card, const TensorType& wide, int64_t rank);
/// Whether the kernel can read an operand through this view.
bool has_aligned_rows(const View& view);

void lower_adapted_gate(Site& site);

}  // namespace cotan::cuda
