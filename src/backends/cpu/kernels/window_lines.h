// Cuts a range of a window's results into the runs that lie along one line.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cpu/kernels/window.h"

namespace cotan::cpu {

/// Results that differ only in their place along the last axis.
struct ResultLine {
  int64_t image, depth, height;
  Interval width;
  int64_t first_pixel;  // numbered through the whole batch

  /// The first pixel, numbered likewise, of the input line that some taps read. It is -1 if they read padding.
  int64_t source(const Window& window, int64_t depth_tap, int64_t height_tap) const {
    const int64_t z = depth * window[0].stride + depth_tap * window[0].dilation - window[0].pad_before;
    const int64_t y = height * window[1].stride + height_tap * window[1].dilation - window[1].pad_before;
    if (z < 0 || z >= window[0].input || y < 0 || y >= window[1].input) return -1;
    return ((image * window[0].input + z) * window[1].input + y) * window[2].input;
  }
};

/// Calls `body(line)` in order, on lines of at most `longest` results.
template <class Body>
void for_each_line(const Window& window, Interval pixels, int64_t longest, const Body& body) {
  if (pixels.begin >= pixels.end) return;
  const int64_t width = window[2].output, index = pixels.begin / width, plane = index / window[1].output;
  ResultLine line{.image = plane / window[0].output,
                  .depth = plane % window[0].output,
                  .height = index % window[1].output,
                  .width = {pixels.begin % width, 0},
                  .first_pixel = pixels.begin};
  while (line.first_pixel < pixels.end) {
    const int64_t count = std::min({longest, width - line.width.begin, pixels.end - line.first_pixel});
    line.width.end = line.width.begin + count;
    body(line);
    line.first_pixel += count;
    line.width.begin = line.width.end;
    if (line.width.begin < width) continue;
    line.width.begin = 0;
    if (++line.height < window[1].output) continue;
    line.height = 0;
    if (++line.depth < window[0].output) continue;
    line.depth = 0;
    ++line.image;
  }
}

}  // namespace cotan::cpu
