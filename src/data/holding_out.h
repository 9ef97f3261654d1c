// Choosing examples to validate on.
#pragma once

#include "data/corpus.h"

namespace cotan::data {

/// As `Examples::split`: the members that stay, and those that are held out, both in their old order.
std::pair<Ints, Ints> hold_out(const std::vector<Facts>& facts, const Ints& members, double share, uint64_t seed);

}  // namespace cotan::data
