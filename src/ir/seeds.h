// Random choices on the host, which a seed fixes for every platform and release.
#pragma once

#include <string_view>

#include "cotan/shape.h"

namespace cotan {

/// A seed that depends on both arguments.
uint64_t derive_seed(uint64_t seed, std::string_view purpose);

/// A number below `bound`. It moves the seed on.
int64_t draw_below(int64_t bound, uint64_t& seed);

/// The numbers below `count` in a random order.
Ints shuffled(int64_t count, uint64_t seed);

}  // namespace cotan
