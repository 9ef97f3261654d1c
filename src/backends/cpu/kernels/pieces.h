// Packing a matrix that is much of a model without ever holding both forms whole.
#pragma once

#include <cstdint>

#include "backends/cpu/function_ref.h"

namespace cotan::cpu {

/// A dense matrix of weights, in either order. Strides count bytes.
struct PieceShape {
  int64_t channels, channel_stride;
  int64_t panel_channels;               ///< Every piece starts at a multiple of this.
  int64_t depth = 1, depth_stride = 0;  ///< May be left out if each channel's weights are together.
};

/// Calls `pack(first, count)` on runs of channels that cover them all. There is one run, unless the weights are large
/// and about to be stowed: then the memory of each run is given back as soon as it is packed. `pack` must not throw.
void pack_in_pieces(const void* weights, const PieceShape& shape, FunctionRef<void(int64_t first, int64_t count)> pack);

}  // namespace cotan::cpu
