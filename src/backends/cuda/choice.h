// Which card `auto` takes.
#pragma once

#include <optional>
#include <vector>

namespace cotan::cuda {

/// One of these that opens, has room and takes a kernel. A card that the process already uses comes first, since its
/// other tensors are there. Otherwise they are tried from the largest down until one is mostly free, and the one with
/// most room is taken.
std::optional<int> choose_card(std::vector<int> cards);

}  // namespace cotan::cuda
