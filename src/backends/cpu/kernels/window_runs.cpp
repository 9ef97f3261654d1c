// Finds, on each axis and for each tap, the outputs that a piece of an image is joined to.
#include "backends/cpu/kernels/window_runs.h"

namespace cotan::cpu {
namespace {

// Runs go along the last axis that has this many outputs, since shorter ones cost more to start than to do.
constexpr int64_t kShortLine = 6;
// Half of a 32 KiB L1. Wide pixels get longer pieces, which then repay the fetching of a tap's weights.
constexpr int64_t kPieceBytes = 16 << 10, kFewestPiecePixels = 96;

int axis_of_runs(const Window& window) {
  int best = 2;
  for (int axis = 1; axis >= 0 && window[best].output < kShortLine; --axis)
    if (window[axis].output > window[best].output) best = axis;
  return best;
}

/// The pixels of an axis that a piece may meet.
struct Reach {
  Interval inputs, outputs;
};

/// Adds an axis to the numbers of a run. Its count is 0 if the tap joins nothing within reach.
WindowRun with_axis(const WindowRun& outer, const WindowAxis& axis, const Reach& reach, int64_t tap) {
  const auto& [inputs, outputs] = reach;
  const int64_t input = outputs.begin * axis.stride + tap * axis.dilation - axis.pad_before;
  const auto [begin, end] =
      steps_inside(input - inputs.begin, axis.stride, outputs.end - outputs.begin, inputs.end - inputs.begin);
  return {.tap = outer.tap * axis.kernel + tap,
          .x = outer.x * axis.input + input + begin * axis.stride,
          .y = outer.y * axis.output + outputs.begin + begin,
          .count = outer.count * (end - begin)};
}

}  // namespace

WindowRuns::WindowRuns(const Window& window, Side side, int64_t pixel_bytes)
    : window_(window), side_(side), along_(axis_of_runs(window)), x_step_(window[along_].stride) {
  for (int axis = 0; axis < 3; ++axis) {
    pieces_[axis] = size_of_side(window[axis]);
    if (axis > along_) x_step_ *= window[axis].input, y_step_ *= window[axis].output;
  }
  const WindowAxis& line = window[along_];
  const int64_t outputs = std::max(kFewestPiecePixels, kPieceBytes / pixel_bytes);
  pieces_[along_] = std::min(size_of_side(line), ceil_div(line.output, outputs));
  const int64_t length = ceil_div(size_of_side(line), pieces_[along_]);
  longest_run_ = side == Side::Input ? std::min(line.output, ceil_div(length, line.stride)) : length;
}

void WindowRuns::for_each(int64_t piece, FunctionRef<void(const WindowRun&)> visit) const {
  std::array<Reach, 3> reach;
  for (int axis = 2; axis >= 0; piece /= pieces_[axis--]) {
    reach[axis] = {{0, window_[axis].input}, {0, window_[axis].output}};
    Interval& own = side_ == Side::Input ? reach[axis].inputs : reach[axis].outputs;
    own = part_of(own, pieces_[axis], piece % pieces_[axis]);
  }
  for (int64_t deep = 0; deep < window_[0].kernel; ++deep) {
    const WindowRun plane = with_axis({.count = 1}, window_[0], reach[0], deep);
    for (int64_t down = 0; plane.count > 0 && down < window_[1].kernel; ++down) {
      const WindowRun line = with_axis(plane, window_[1], reach[1], down);
      for (int64_t across = 0; line.count > 0 && across < window_[2].kernel; ++across)
        if (const WindowRun run = with_axis(line, window_[2], reach[2], across); run.count > 0) visit(run);
    }
  }
}

}  // namespace cotan::cpu
