// The products and windows that the f32 lowerings do not take: f64, integers, and the positions of maxima alone.
#pragma once

#include "backends/cpu/lowering.h"

namespace cotan::cpu {

std::vector<Lowering> lowerings_beyond_f32();

}  // namespace cotan::cpu
