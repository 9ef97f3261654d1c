// What the kernels for Hopper's tensor cores share, in which four warps multiply straight from shared memory.
#pragma once

#include <string>

#include "cotan/dtype.h"

namespace cotan::cuda {

inline constexpr int kBoxSide = 64;

/// The boxes that factors lie in, `describe_slice`, and
/// `MULTIPLY(sums, left, right, adds, transposes_left, transposes_right)` for 64 rows of so many columns.
std::string define_warp_groups(DType dtype, int columns);

}  // namespace cotan::cuda
