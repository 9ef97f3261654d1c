// All-reduce on the CPU: a bucket is handed over to be summed on another thread, and fetched later.
#pragma once

#include "backends/cpu/lowering.h"

namespace cotan::cpu {

std::vector<Lowering> all_reduce_lowerings();

}  // namespace cotan::cpu
