// The pairs of pixels that a sliding window joins, as runs along one axis, for kernels that go a tap at a time.
#pragma once

#include "backends/cpu/kernels/window.h"

namespace cotan::cpu {

/// Through `tap`, output `y + i * y_step()` reads input `x + i * x_step()`, for each i below `count`. Taps and pixels
/// are numbered in row-major order. No run meets padding.
struct WindowRun {
  int64_t tap, x, y, count;
};

/// Cuts an image into pieces of lines, which threads can take without sharing a pixel.
class WindowRuns {
 public:
  /// Whose pixels are cut.
  enum class Side : uint8_t { Input, Output };

  /// A piece is as long as keeps it in L1, if a pixel of x and one of y together take `pixel_bytes`.
  WindowRuns(const Window& window, Side side, int64_t pixel_bytes);

  int64_t pieces() const { return pieces_[0] * pieces_[1] * pieces_[2]; }
  int64_t longest_run() const { return longest_run_; }
  int64_t x_step() const { return x_step_; }
  int64_t y_step() const { return y_step_; }

  /// Visits the runs that meet one piece of an image, in the order of their taps.
  void for_each(int64_t piece, FunctionRef<void(const WindowRun& run)> visit) const;

 private:
  int64_t size_of_side(const WindowAxis& axis) const { return side_ == Side::Input ? axis.input : axis.output; }

  Window window_;
  Side side_;
  int along_;                      // the axis of the runs
  std::array<int64_t, 3> pieces_;  // on each axis
  int64_t longest_run_, x_step_, y_step_ = 1;
};

}  // namespace cotan::cpu
