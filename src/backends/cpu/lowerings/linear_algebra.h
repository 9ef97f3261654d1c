// The lowerings of the primitives of linear algebra.
#pragma once

#include "backends/cpu/lowering.h"

namespace cotan::cpu {

std::vector<Lowering> linear_algebra_lowerings();

}  // namespace cotan::cpu
