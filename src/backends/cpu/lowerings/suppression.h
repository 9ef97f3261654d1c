// The lowering of non-maximum suppression.
#pragma once

#include "backends/cpu/lowering.h"

namespace cotan::cpu {

std::vector<Lowering> suppression_lowerings();

}  // namespace cotan::cpu
