// Scales a recurrent layer's weights in blocks, and takes a step's rows through them.
#include "backends/cpu/kernels/paired_steps.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels/paired_product.h"

namespace cotan::cpu {
namespace {

using paired::kRows;

constexpr int64_t kBlockColumns = 64;
// A narrower layer's tiles are too shallow to gain.
constexpr int64_t kLeastWidth = 128;
// Timed on Zen 3. With fewer, a short last strip and the scaling of the rows cost what pairing saves.
constexpr int64_t kFewestRows = 20;

}  // namespace

bool PairedSteps::suits(int64_t width, int64_t rows) {
  return PairedProduct::is_quicker_here() && width >= kLeastWidth && width <= paired::kMostDepth &&
         width % microkernels(active_isa()).panel_columns == 0 && rows >= kFewestRows && rows <= paired::kMostRows;
}

PairedSteps::PairedSteps(const Matrix& matrix, int64_t directions, int64_t gates, bool is_backward)
    : matrix_(matrix),
      directions_(directions),
      gates_(gates),
      is_backward_(is_backward),
      blocks_(ceil_div(matrix.n, kBlockColumns)),
      block_floats_(paired::block_floats(matrix.k, kBlockColumns)),
      kernels_(*paired::kernels_for(active_isa())),
      packer_(microkernels(active_isa())) {}

void PairedSteps::pack(const float* weights, float* packed, int threads) const {
  const int64_t width = matrix_.n, stride = matrix_.strides.column;
  int64_t offsets[paired::kMostDepth];
  for (int64_t k = 0; k < width; ++k) offsets[k] = k * matrix_.strides.row;
  parallel_for(threads, directions_ * gates_ * blocks_, [&](int64_t index, int) {
    const int64_t column = index % blocks_ * kBlockColumns, columns = std::min(kBlockColumns, width - column);
    float* const block = packed + index * block_floats_;
    packer_.pack({weights + index / blocks_ * width * width + column * stride, offsets, width, columns, stride}, block,
                 width * packer_.panel_columns);
    kernels_.scale_block(block, width, columns);
  });
}

int64_t PairedSteps::scratch_floats(int64_t rows) const {
  return ceil_div(rows, kRows) * paired::strip_floats(matrix_.k);
}

void PairedSteps::multiply(const Step& step, const float* packed, float* scratch) const {
  const int64_t width = matrix_.n, pieces = gates_ * blocks_;
  // The tensors are fetched one after another, at a pace that lets each but the last end amid a piece.
  int64_t coming_floats = 0;
  for (const auto& [first_row, blocks] : step.coming) coming_floats += first_row ? step.rows * blocks * width : 0;
  const int64_t tiles = std::max<int64_t>(1, pieces - std::ssize(step.coming) + 1) * ceil_div(step.rows, kRows) *
                        kBlockColumns / packer_.panel_columns;
  const int64_t pace = whole_lines(ceil_div(coming_floats, tiles));
  paired::Upcoming upcoming;
  auto next = step.coming.begin();

  for (int64_t turn = 0; turn < pieces; ++turn) {
    for (; upcoming.runs == 0 && next != step.coming.end(); ++next) {
      const int64_t floats = next->blocks * width;
      upcoming = {.run = next->first_row,
                  .runs = next->first_row ? step.rows : 0,
                  .run_floats = floats,
                  .run_stride = directions_ * floats,
                  .piece_floats = whole_lines(ceil_div(floats, std::max<int64_t>(1, floats / pace)))};
    }
    const int64_t piece = step.starts_at_the_end ? pieces - 1 - turn : turn;
    const int64_t gate = piece / blocks_, column = piece % blocks_ * kBlockColumns;
    if (is_backward_ ? turn % blocks_ == 0 : turn == 0) {
      kernels_.scale_rows({.data = step.passed + (is_backward_ ? gate * width : 0),
                           .rows = step.rows,
                           .depth = width,
                           .row_stride = directions_ * (is_backward_ ? gates_ : 1) * width,
                           .depth_stride = 1},
                          scratch);
    }
    float* const sums = step.sums + column + (is_backward_ ? 0 : gate * step.gate_pitch);
    kernels_.multiply({.strips = scratch,
                       .block = packed + (step.direction * pieces + piece) * block_floats_,
                       .rows = step.rows,
                       .columns = std::min(kBlockColumns, width - column),
                       .depth = width,
                       .c = sums,
                       .c_pitch = step.sums_pitch,
                       .addend = is_backward_ && turn >= blocks_ ? sums : nullptr,
                       .low = -INFINITY,
                       .high = INFINITY},
                      upcoming);
  }
}

}  // namespace cotan::cpu
