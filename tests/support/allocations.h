// Counts the allocations of the whole test program.
#pragma once

#include <cstdint>

namespace cotan::testing {

int64_t allocation_count();

}  // namespace cotan::testing
