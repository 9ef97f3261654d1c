// Division that rounds up.
#pragma once

#include <cstdint>

namespace cotan {

/// How many parts of a positive size hold a count that is not negative.
constexpr int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

}  // namespace cotan
