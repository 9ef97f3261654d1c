// Products and windows in the types that the f32 kernels do not take: f64, and integers.
#pragma once

#include "backends/cpu/lowering.h"

namespace cotan::cpu {

std::vector<Lowering> lowerings_beyond_f32();

}  // namespace cotan::cpu
