// Finds the tiles that Winograd's algorithm would spoil.
//
// It mixes the pixels of a tile, and the taps of a filter, and counts on each to cancel in the results that do not
// depend on it. A NaN or an infinity never does, and an outlier leaves its rounding error behind. Channels are not
// mixed in that way, so the size of a pixel or a tap is the largest magnitude over its channels; that of a NaN is
// infinite. A zero is no measure of its neighbours: sparse data is not full of outliers.
#pragma once

#include <array>
#include <bitset>
#include <span>

#include "backends/cpu/kernels/winograd_transforms.h"

namespace cotan::cpu {

struct Tiling;

/// The size of each tap, over many filters.
using TapSizes = std::array<float, 9>;

bool has_outlier(const TapSizes& sizes);

/// The same for a tile of up to four `results` along one axis, given the sizes of the pixels that it reads. Here a
/// window of zeros counts, so that it gives exactly zero.
bool has_outlier(std::span<const float> pixels, int64_t taps, int64_t results);

/// What a tile of results needs, forwards or for the input gradient.
struct TileVerdict {
  bool is_direct = false;  ///< It must be computed by the plain sum.
  std::bitset<16> empty;   ///< Otherwise: the results, in row-major order, whose windows hold only zeros.
};

/// `largest` is the size of the tile's largest pixel.
TileVerdict judge_tile(const WinogradTransforms& transforms, const Tiling& tiling, int64_t tile, const float* source,
                       const TilePlace& place, float largest);

/// A tile of x or dy, as the weight gradient judges it.
struct TileSizes {
  float largest;
  float least_corner;  ///< Of those that are not zero, or else 0.
};

TileSizes measure_tile(const WinogradTransforms& transforms, const float* image, const TilePlace& place, float largest);

inline constexpr int64_t kMostMarkedTiles = 256;

/// Sets the marks of those tiles, all of one image, that the weight gradient must add by the plain sum.
void mark_outliers(std::span<const TileSizes> tiles, bool* marks);

}  // namespace cotan::cpu
