// Folds each tap of a window into a piece of the result in turn, while that is in L1.
#include "backends/cpu/kernels/f64_pooling.h"

#include <bit>
#include <cmath>

#include "backends/cpu/kernels/window_runs.h"

namespace cotan::cpu {
namespace {

constexpr double kCyclesPerElement = 1.5;

/// Without a branch, which random data would mislead.
int64_t choose(bool condition, int64_t yes, int64_t no) { return no ^ ((yes ^ no) & -int64_t{condition}); }

/// Calls `start(at)` for each element of y, and then `meet(at, value, pixel)` for each input in its window, in order.
template <class Start, class Meet>
void fold_windows(const PoolShape& shape, const double* x, int threads, const Start& start, const Meet& meet) {
  const int64_t channels = shape.channels, x_image = input_pixels(shape.window) * channels;
  const int64_t y_image = output_pixels(shape.window) * channels;
  parallel_ranges(threads, shape.batch * y_image, kCyclesPerElement, [&](int64_t begin, int64_t end, int) {
    for (int64_t at = begin; at < end; ++at) start(at);
  });
  const WindowRuns runs(shape.window, WindowRuns::Side::Output, 2 * channels * int64_t{sizeof(double)});
  const int64_t pieces = runs.pieces(), x_step = runs.x_step(), y_step = runs.y_step() * channels;
  const double cycles = kCyclesPerElement * runs.longest_run() * channels * kernel_taps(shape.window);
  parallel_ranges(threads, shape.batch * pieces, cycles, [&](int64_t begin, int64_t end, int) {
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t image = piece / pieces;
      runs.for_each(piece % pieces, [=](const WindowRun& run) {
        int64_t pixel = run.x, at = image * y_image + run.y * channels;
        for (int64_t left = run.count; left > 0; --left, pixel += x_step, at += y_step) {
          const double* const values = x + image * x_image + pixel * channels;
          for (int64_t channel = 0; channel < channels; ++channel) meet(at + channel, values[channel], pixel);
        }
      });
    }
  });
}

}  // namespace

void window_sum(const PoolShape& shape, const double* x, double* y, int threads) {
  fold_windows(
      shape, x, threads, [y](int64_t at) { y[at] = 0; }, [y](int64_t at, double value, int64_t) { y[at] += value; });
}

void max_pool(const PoolShape& shape, const double* x, double* y, int32_t* winners, int threads) {
  const auto start = [=](int64_t at) { y[at] = -INFINITY, winners[at] = -1; };
  const auto meet = [=](int64_t at, double value, int64_t pixel) {
    const bool wins = (winners[at] < 0) | (!(value <= y[at]) & !std::isnan(y[at]));
    y[at] = std::bit_cast<double>(choose(wins, std::bit_cast<int64_t>(value), std::bit_cast<int64_t>(y[at])));
    winners[at] = static_cast<int32_t>(choose(wins, pixel, winners[at]));
  };
  fold_windows(shape, x, threads, start, meet);
}

}  // namespace cotan::cpu
