// Discards the channels that have been packed: the start of the matrix, or the start of each of its rows.
#include "backends/cpu/kernels/pieces.h"

#include <algorithm>

#include "backends/cpu/thread_pool.h"
#include "ir/stowage.h"

namespace cotan::cpu {
namespace {

// With so many, even a model that is one matrix grows by only an eighth.
constexpr int64_t kMostPieces = 8;
// A piece fills a huge page, and its part of a row two small ones. Less would not repay the calls to the system.
constexpr int64_t kLeastPieceBytes = 2 << 20, kLeastRunBytes = 8 << 10;

}  // namespace

void pack_in_pieces(const void* weights, const PieceShape& shape,
                    FunctionRef<void(int64_t first, int64_t count)> pack) {
  const int64_t rows = shape.depth_stride > shape.channel_stride ? shape.depth : 1;
  const int64_t row_bytes = shape.channels * shape.channel_stride;
  const int64_t pieces = std::min({kMostPieces, rows * row_bytes / kLeastPieceBytes, row_bytes / kLeastRunBytes});
  if (pieces < 2 || !Stowage::may_discard(weights)) return pack(0, shape.channels);

  const int64_t step = round_up(ceil_div(shape.channels, pieces), shape.panel_channels);
  for (int64_t first = 0; first < shape.channels; first += step) {
    for (int64_t row = 0; first > 0 && row < rows; ++row)
      Stowage::discard(static_cast<const char*>(weights) + row * shape.depth_stride, first * shape.channel_stride);
    pack(first, std::min(step, shape.channels - first));
  }
}

}  // namespace cotan::cpu
