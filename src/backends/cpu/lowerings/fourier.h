// The lowering of Fourier transforms.
#pragma once

#include "backends/cpu/lowering.h"

namespace cotan::cpu {

std::vector<Lowering> fourier_lowerings();

}  // namespace cotan::cpu
