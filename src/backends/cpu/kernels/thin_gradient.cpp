// Adds up the products of a thin image's patches and a wide image's pixels, in linked tiles.
#include "backends/cpu/kernels/thin_gradient.h"

#include <algorithm>

#include "backends/cpu/kernels/product.h"

namespace cotan::cpu {
namespace {

// Beyond these, packing was measured to be quicker.
constexpr int64_t kMostRows = 3 * kStripRows, kMostColumns = 256;
// Pixels that a tile takes at a time. They repay loading and storing its sums, and their lines stay in L1.
constexpr int64_t kTileDepth = 32;
// A shorter line does not repay starting a link.
constexpr int64_t kShortestLine = 8;

bool fits(int64_t rows, int64_t columns) {
  return rows > 0 && rows <= kMostRows && columns > 0 && columns <= kMostColumns && columns % kLinkedColumns == 0;
}

/// A pointwise layer may have either side thin, and takes the thinner.
bool has_thin_x(const ConvolutionShape& shape) {
  return !keeps_pixels(shape.window) || shape.in_channels <= shape.out_channels;
}

}  // namespace

bool ThinWeightGradient::suits(const ConvolutionShape& shape) {
  if (shape.groups != 1 || shape.batch * output_pixels(shape.window) < kTileDepth) return false;
  if (!has_thin_x(shape)) return fits(shape.out_channels, shape.in_channels);
  return fits(shape.in_channels * kernel_taps(shape.window), shape.out_channels) &&
         (keeps_pixels(shape.window) || shape.window[2].output >= kShortestLine);
}

ThinWeightGradient::ThinWeightGradient(const ConvolutionShape& shape, int threads)
    : x_is_thin_(has_thin_x(shape)),
      sweep_(sweeps_of(shape.window, ConvolutionPass::Forward)[0]),
      image_(shape.batch, x_is_thin_ ? shape.in_channels : shape.out_channels,
             x_is_thin_ ? shape.in_channels : shape.out_channels, {sweep_}),
      rows_(x_is_thin_ ? shape.in_channels * kernel_taps(shape.window) : shape.out_channels),
      columns_(x_is_thin_ ? shape.out_channels : shape.in_channels),
      pixels_(shape.batch * output_pixels(shape.window)),
      line_pixels_(keeps_pixels(shape.window) ? pixels_ : shape.window[2].output),
      parts_(useful_threads(threads, static_cast<double>(pixels_ * rows_ * columns_) / kLinkedColumns)),
      isa_(active_isa()) {}

void ThinWeightGradient::add_pixels(Interval pixels, const float* thin, const float* wide, float* sums) const {
  const IndexMap places = image_.pixels(sweep_);
  int64_t a_rows[kMostRows], link_count = 0;
  image_.patch(sweep_, rows_ / (sweep_[0].taps * sweep_[1].taps * sweep_[2].taps)).fill(0, rows_, a_rows);
  Link links[kTileDepth / kShortestLine];
  LinkedTiles tiles{.a = thin,
                    .a_step = places.inner_stride(),
                    .b_step = columns_,
                    .links = links,
                    .link_counts = {&link_count, 1},
                    .c_row_stride = columns_,
                    .adds = true};
  const LinkedKernel multiply = linked_kernel(isa_);
  const int64_t strips = ceil_div(rows_, kStripRows);
  for (int64_t pixel = pixels.begin; pixel < pixels.end;) {
    // A piece of one line, or several whole ones.
    tiles.depth = std::min({kTileDepth, line_pixels_ - pixel % line_pixels_, pixels.end - pixel});
    link_count = tiles.depth == line_pixels_ ? std::min(kTileDepth, pixels.end - pixel) / line_pixels_ : 1;
    for (int64_t link = 0; link < link_count; ++link, pixel += tiles.depth)
      links[link] = {.a = places[pixel], .b = pixel * columns_};
    Fetcher fetcher(wide + pixel * columns_, 1, 0, link_count * tiles.depth * columns_,
                    link_count * strips * columns_ / kLinkedColumns);
    for (int64_t column = 0; column < columns_; column += kLinkedColumns) {
      // Even strips, since a short one could not hide the latency of a multiply-add.
      for (int64_t row = 0, left = strips; left > 0; row += tiles.rows, --left) {
        tiles.rows = rows_ - row >= left * kStripRows ? kStripRows : ceil_div(rows_ - row, left);
        tiles.a_rows = a_rows + row, tiles.b = wide + column, tiles.c = sums + row * columns_ + column;
        multiply(tiles, fetcher);
      }
    }
  }
}

void ThinWeightGradient::run(const float* x, const float* dy, float* dweights, float* scratch) const {
  const float* const thin = image_.prepare(x_is_thin_ ? x : dy, scratch, parts_) + image_.origin(sweep_);
  float* const sums = scratch + image_.floats();
  const int64_t floats = rows_ * columns_;
  parallel_for(parts_, parts_, [&](int64_t part, int) {
    std::fill_n(sums + part * floats, floats, 0.F);
    add_pixels(part_of({0, pixels_}, parts_, part), thin, x_is_thin_ ? dy : x, sums + part * floats);
  });
  parallel_ranges(parts_, rows_, static_cast<double>(parts_ * columns_), [&](int64_t begin, int64_t end, int) {
    float *const first = sums + begin * columns_, *const last = sums + end * columns_;
    for (int64_t part = 1; part < parts_; ++part)
      std::transform(first, last, first + part * floats, first, std::plus());
  });
  if (x_is_thin_)
    microkernels(isa_).transpose(sums, columns_, rows_, columns_, dweights, rows_);
  else
    std::copy_n(sums, floats, dweights);
}

}  // namespace cotan::cpu
