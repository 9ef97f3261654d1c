// LU and Cholesky's factorisation of larger matrices, in place. Nearly all their arithmetic is in products.
#pragma once

#include "backends/cpu/kernels/substitution.h"

namespace cotan::cpu {

/// How many columns of LU are factorised at once, apart from the rest.
inline constexpr int64_t kPanelColumns = 8;

/// As the op `Lu`. `panel` has room for `kPanelColumns` columns.
void factor_lu_by_blocks(const MatrixBlock<double>& a, int32_t* pivots, double* panel,
                         const ProductResources& resources);

/// Turns the upper triangle into the transpose of the op `Cholesky`, and spoils the lower. False if that fails.
bool factor_cholesky_by_blocks(const MatrixBlock<double>& a, const ProductResources& resources);

}  // namespace cotan::cpu
