// The packed form of a matrix of 8-bit weights, which is the same on every instruction set.
//
// A panel holds 16 columns at their whole depth, as signed bytes. Each line of it has a quad of four depths for each
// column in turn, which is what a dot-product instruction reads. Depth and columns are padded with zeros.
//
//   | bounds | one-sided bounds | 16 column sums | line 0: c0 k0-3, c1 k0-3, ... c15 k0-3 | line 1: c0 k4-7, ... | ...
//
// A run is 32 depths. Without a dot product, x86 multiplies bytes only by `pmaddubsw`, which adds the two halves of a
// quad into a 16-bit lane each and saturates. Each run's RunBounds say for which rows of A it is exact all the
// same. The one-sided ones are for an A that is never below its zero point, as after a ReLU: products with positive
// and with negative weights then cancel, so only the greater of the two kinds counts.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cpu/platform.h"
#include "backends/cpu/thread_pool.h"

namespace cotan::cpu {

inline constexpr int64_t kIntegerPanelColumns = 16;
inline constexpr int64_t kQuadDepth = 4, kPanelLineBytes = kQuadDepth * kIntegerPanelColumns;
/// Depth is padded to the two quads that one turn of a kernel's loop takes.
inline constexpr int64_t kTurnDepth = 2 * kQuadDepth;
/// Of trained layers, most runs this deep fit 16 bits, and emptying the lanes after each adds only an eighth.
inline constexpr int64_t kRunDepth = 32, kRunBytes = kRunDepth * kIntegerPanelColumns;

/// The size of some rows of A over one run or, in a panel, the greatest size that its weights allow.
struct RunBounds {
  static constexpr int32_t kEnergyUnit = 32;
  static constexpr int16_t kUnmeasured = INT16_MAX;  // more than any weights allow

  /// The sum of (a - zero point)² over the depths that share a lane. While that times the same sum of the weights is
  /// at most 32767², the lane's sum of products fits 16 bits, by the Cauchy-Schwarz inequality.
  int16_t energy;
  /// The greatest byte. While that times the sum of a pair of weights fits 16 bits, so does their pair of products.
  int16_t peak;
};

/// Where the parts of a panel start.
struct PanelLayout {
  explicit constexpr PanelLayout(int64_t depth)
      : depth(std::max(kTurnDepth, round_up(depth, kTurnDepth))),
        runs(ceil_div(this->depth, kRunDepth)),
        sums(round_up(2 * runs * int64_t{sizeof(RunBounds)}, kPanelLineBytes)),
        lines(sums + kPanelLineBytes),
        bytes(lines + this->depth * kIntegerPanelColumns) {}

  int64_t depth, runs, sums, lines, bytes;
};

/// Matrices whose element [tap * channels + channel, column] is found by one stride for each of those.
struct WeightMatrices {
  int64_t count, taps = 1, channels, columns;
  int64_t matrix_stride, tap_stride = 0, channel_stride, column_stride;
  bool is_signed;
};

/// Each matrix becomes ceil(columns / 16) panels.
int64_t panels_bytes(const WeightMatrices& matrices);
void pack_panels(const WeightMatrices& matrices, const void* weights, void* panels, int threads);
void unpack_panels(const WeightMatrices& matrices, const void* panels, void* weights);

}  // namespace cotan::cpu
