// Tells the analysis of decoders that it can see all of a builder's decisions.
#pragma once

#include <cstddef>

namespace cotan::decoder {

/// In `GraphState::annotations`: left by a builder that branches only on values that it reads with `known_value`.
struct ShowsItsBranches {
  size_t callers;  ///< How many `Func::call`s enclosed it.
};

}  // namespace cotan::decoder
