// What builders and the analysis of decoders tell each other, in `GraphState::annotations`.
#pragma once

#include <cstddef>

namespace cotan::decoder {

/// Left by a builder that branches only on values that it reads with `known_value`.
struct ShowsItsBranches {
  size_t callers;  ///< How many `Func::call`s enclosed it.
};

/// Put there before a build: an attention that would keep only its window in a buffer keeps a past that grows instead.
struct KeepsWholePasts {};

}  // namespace cotan::decoder
