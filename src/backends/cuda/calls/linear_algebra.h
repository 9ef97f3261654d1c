// The primitives of linear algebra, by cuSOLVER and cuBLAS.
#pragma once

#include "backends/cuda/site.h"

namespace cotan::cuda {

/// The libraries count a matrix's elements in 32 bits.
inline constexpr int64_t kMostMatrixElements = INT32_MAX;

/// For what `fit_factorizations` leaves. Any result of `Qr`, `Eigh` and `Svd` may be left out.
void lower_linear_algebra(Site& site);

}  // namespace cotan::cuda
