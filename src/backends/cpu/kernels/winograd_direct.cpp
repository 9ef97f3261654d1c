// The plain sum, for the tiles that Winograd's algorithm would spoil.
#include <algorithm>

#include "backends/cpu/kernels/index_map.h"
#include "backends/cpu/kernels/winograd.h"

namespace cotan::cpu {
namespace {

/// 0, `Step`, 2 `Step` and on, as a product's table of offsets.
template <int64_t Count, int64_t Step>
constexpr std::array<int64_t, Count> kEvery = [] {
  std::array<int64_t, Count> offsets{};
  for (int64_t index = 0; index < Count; ++index) offsets[index] = index * Step;
  return offsets;
}();

constexpr auto& kWindowRows = kEvery<TileWindows::kMostResults, TileWindows::kRowFloats>;
constexpr auto& kConsecutive = kEvery<TileWindows::kRowFloats, 1>;

}  // namespace

TileWindows::TileWindows(const Tiling& tiling, int64_t tile)
    : source_place(tiling.source_place(tile)), result_place(tiling.result_place(tile)) {
  for (int64_t row = 0; row < result_place.rows.end; ++row)
    for (int64_t column = 0; column < result_place.columns.end; ++column)
      results[count++] = result_place.corner + row * result_place.row_stride + column * result_place.column_stride;
}

void TileWindows::gather(const float* source, Interval channels, bool flips) {
  const auto [corner, row_stride, column_stride, rows, columns, all_channels, ahead] = source_place;
  std::fill_n(values, count * kRowFloats, 0.f);
  for (int64_t index = 0; index < count; ++index) {
    for (int tap = 0; tap < 9; ++tap) {
      const int64_t row = index / result_place.columns.end + tap / 3,
                    column = index % result_place.columns.end + tap % 3;
      if (row < rows.begin || row >= rows.end || column < columns.begin || column >= columns.end) continue;
      const float* const pixel = source + (corner + row * row_stride + column * column_stride);
      float* to = values + index * kRowFloats + (flips ? 8 - tap : tap);
      for (int64_t channel = channels.begin; channel < channels.end; ++channel, to += 9) *to = pixel[channel];
    }
  }
}

/// A product of no depth, which writes just the epilogue to the windows' results.
BlockProduct Winograd::into_results(const Operands& operands, const TileWindows& windows, Interval panels) const {
  const Epilogue& epilogue = operands.epilogue;
  const int64_t width = kernels_->panel_columns, first = panels.begin * width;
  return {.rows = windows.count,
          .columns = std::min(panels.end * width, tiling_.result_channels) - first,
          .depth = 0,
          .a = windows.values,
          .a_rows = kWindowRows.data(),
          .a_depth = kConsecutive.data(),
          .b = windows.values,
          .b_panel_stride = 0,
          .b_depth_stride = width,
          .c = operands.result + first,
          .c_rows = windows.results,
          .addend = epilogue.residual ? epilogue.residual + first : nullptr,
          .bias = epilogue.bias ? epilogue.bias + first : nullptr,
          .low = epilogue.low,
          .high = epilogue.high,
          .a_is_contiguous = true};
}

void Winograd::sum_directly(const Operands& operands, int64_t tile, Interval panels) const {
  const int64_t sources = tiling_.source_channels;
  TileWindows windows(tiling_, tile);
  alignas(kCacheLineBytes) float taps[TileWindows::kRowFloats * kWidestPanel];
  for (int64_t first = 0; first < sources; first += kFiltersAtOnce) {
    const Interval channels{first, std::min(sources, first + kFiltersAtOnce)};
    windows.gather(operands.source, channels, !is_forward_);
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      BlockProduct product = into_results(operands, windows, {panel, panel + 1});
      product.depth = (channels.end - first) * 9;
      product.b = weights_are_packed_ ? taps_in_f32(operands.weights, panel, channels, taps) : taps;
      if (!weights_are_packed_) pack_taps(operands.weights, panel, channels, taps);
      if (first > 0) product.addend = product.c, product.bias = nullptr;
      if (channels.end < sources) product.low = Epilogue().low, product.high = Epilogue().high;
      kernels_->multiply(product);
    }
  }
}

void Winograd::clear_empty(const Operands& operands, int64_t tile, const TileVerdict& verdict, Interval panels) const {
  TileWindows windows(tiling_, tile);
  int64_t empty = 0;
  for (int64_t index = 0; index < windows.count; ++index)
    if (verdict.empty[index]) windows.results[empty++] = windows.results[index];
  windows.count = empty;
  kernels_->multiply(into_results(operands, windows, panels));
}

/// dweights[result channel, (channel, tap)] += dy[result channel, pixel] windows[pixel, (channel, tap)]
void WinogradWeightGradient::add_directly(const float* x, const float* dy, int64_t tile, Interval channels,
                                          float* dweights) const {
  constexpr int64_t kRows = 16 * kStripRows;
  TileWindows windows(tiling_, tile);
  windows.gather(x, channels, false);
  const IndexMap filters{{tiling_.result_channels, tiling_.source_channels * 9}};
  float* const sums = dweights + channels.begin * 9;
  for (int64_t first = 0; first < tiling_.result_channels; first += kRows) {
    int64_t rows[kRows];
    const int64_t count = std::min(kRows, tiling_.result_channels - first);
    filters.fill(first, count, rows);
    kernels_->multiply({.rows = count,
                        .columns = (channels.end - channels.begin) * 9,
                        .depth = windows.count,
                        .a = dy + first,
                        .a_rows = kConsecutive.data(),
                        .a_depth = windows.results,
                        .b = windows.values,
                        .b_panel_stride = kernels_->panel_columns,
                        .b_depth_stride = TileWindows::kRowFloats,
                        .c = sums,
                        .c_rows = rows,
                        .addend = sums});
  }
}

}  // namespace cotan::cpu
