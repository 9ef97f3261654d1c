// Compares the largest value of a tile with the smallest that it is mixed with.
#include "backends/cpu/kernels/winograd_outliers.h"

#include <algorithm>
#include <optional>

#include "backends/cpu/kernels/winograd.h"

namespace cotan::cpu {
namespace {

// A transform's rounding error is some 1e-7 of its largest value, and each ratio keeps that below about 1e-5 of an
// ordinary result. A tap has a smaller share in a result than a pixel has, and a weight's gradient sums many tiles.
constexpr float kPixelRatio = 64, kTapRatio = 256, kGradientRatio = 2048;
// Below this, neither a transform nor a sum of products overflows.
constexpr float kLargestTame = 0x1p50f;

bool stands_out(float largest, float other, float ratio) { return other > 0 && largest > ratio * other; }

float pixel_size(const WinogradTransforms& transforms, const float* image, const TilePlace& place, int64_t row,
                 int64_t column) {
  return transforms.largest(image + (place.corner + row * place.row_stride + column * place.column_stride),
                            place.channels);
}

/// Every window holds one of the pixels at the tile's centre, so if those are all large, nothing else need be read.
bool has_large_centre(const WinogradTransforms& transforms, int side, const float* source, const TilePlace& place,
                      float largest) {
  const auto inside = [](int64_t index, Interval interval) {
    return std::clamp(index, interval.begin, interval.end - 1);
  };
  for (int row = side / 2; row <= side / 2 + 1; ++row) {
    for (int column = side / 2; column <= side / 2 + 1; ++column) {
      const float size = pixel_size(transforms, source, place, inside(row, place.rows), inside(column, place.columns));
      if (largest > kPixelRatio * size) return false;
    }
  }
  return true;
}

/// The lower median of the tiles that are not all zero. It is 0 if they are so few that it could itself be an outlier.
float typical_size(std::span<const TileSizes> tiles) {
  constexpr int64_t kFewestTiles = 8;
  float sizes[kMostMarkedTiles] = {}, *end = sizes;
  for (const TileSizes& tile : tiles)
    if (tile.largest > 0) *end++ = tile.largest;
  if (end - sizes < kFewestTiles) return 0;
  float* const middle = sizes + (end - sizes - 1) / 2;
  std::nth_element(sizes, middle, end);
  return *middle;
}

}  // namespace

bool has_outlier(const TapSizes& sizes) {
  const float largest = std::ranges::max(sizes);
  return largest > kLargestTame ||
         std::ranges::any_of(sizes, [&](float size) { return stands_out(largest, size, kTapRatio); });
}

bool has_outlier(std::span<const float> pixels, int64_t taps, int64_t results) {
  const float largest = std::ranges::max(pixels);
  if (largest > kLargestTame) return true;
  if (largest <= kPixelRatio * std::min(pixels[2], pixels[3])) return false;  // every window holds one of these
  for (int64_t result = 0; result < results; ++result)
    if (largest > kPixelRatio * std::ranges::max(pixels.subspan(result, taps))) return true;
  return false;
}

TileVerdict judge_tile(const WinogradTransforms& transforms, const Tiling& tiling, int64_t tile, const float* source,
                       const TilePlace& place, float largest) {
  if (largest > kLargestTame) return {.is_direct = true};
  if (largest == 0 || has_large_centre(transforms, tiling.tile, source, place, largest)) return {};

  float sizes[6][6] = {};
  for (int64_t row = place.rows.begin; row < place.rows.end; ++row)
    for (int64_t column = place.columns.begin; column < place.columns.end; ++column)
      sizes[row][column] = pixel_size(transforms, source, place, row, column);

  TileVerdict verdict;
  const TilePlace results = tiling.result_place(tile);
  for (int64_t row = 0; row < results.rows.end; ++row) {
    for (int64_t column = 0; column < results.columns.end; ++column) {
      float window = 0;
      for (int tap = 0; tap < 9; ++tap) window = std::max(window, sizes[row + tap / 3][column + tap % 3]);
      verdict.is_direct |= stands_out(largest, window, kPixelRatio);
      verdict.empty[row * results.columns.end + column] = window == 0;
    }
  }
  return verdict;
}

// The corners tell a lone outlier from the rest, and also lie on both sides of the edge of a region of them.
TileSizes measure_tile(const WinogradTransforms& transforms, const float* image, const TilePlace& place,
                       float largest) {
  float least = 0;
  if (largest == 0) return {largest, least};
  for (const int64_t row : {place.rows.begin, place.rows.end - 1}) {
    for (const int64_t column : {place.columns.begin, place.columns.end - 1}) {
      const float size = pixel_size(transforms, image, place, row, column);
      if (size > 0 && (least == 0 || size < least)) least = size;
    }
  }
  return {largest, least};
}

void mark_outliers(std::span<const TileSizes> tiles, bool* marks) {
  std::optional<float> typical;  // stands in for the corners of a sparse tile
  for (size_t index = 0; index < tiles.size(); ++index) {
    const auto [largest, least_corner] = tiles[index];
    if (largest == 0) continue;
    if (least_corner == 0 && !typical) typical = typical_size(tiles);
    marks[index] |= largest > kLargestTame || largest > kGradientRatio * (least_corner > 0 ? least_corner : *typical);
  }
}

}  // namespace cotan::cpu
