// The lowerings of `Recurrent` and `RecurrentBackward`.
#pragma once

#include "backends/cpu/lowering.h"

namespace cotan::cpu {

std::vector<Lowering> recurrent_lowerings();

}  // namespace cotan::cpu
