// A depthwise or narrowly grouped convolution together with its neighbours, a strip of lines at a time.
//
// Such a layer does so little with each value that it waits for memory, and the layer before it has often made the
// image several times wider. Here that wide image exists only as a ring of the few lines under the window:
//
//      x            ring, in L2          strip            y
//   ┌────┐      ┌───────────────┐                      ┌────┐
//   │    │      │███████████████│  ┌───────────────┐   │    │
//   │▓▓▓▓│ ───► │███████████████│─►│▒▒▒▒▒▒▒▒▒▒▒▒▒▒▒│──►│▒▒▒▒│
//   │    │      │▓▓▓▓▓▓▓▓▓▓▓▓▓▓▓│  └───────────────┘   │    │
//   └────┘      └───────────────┘                      └────┘
//        expansion             window            projection
//
// A task is one strip of one block of channels. A worker whose last task was the strip above keeps its ring; any other
// computes those lines again, to the same bits. Only a projection needs all the channels in one block.
#pragma once

#include <optional>
#include <vector>

#include "backends/cpu/kernels/activation_rows.h"
#include "backends/cpu/kernels/microkernel.h"
#include "backends/cpu/kernels/sliding_line.h"

namespace cotan::cpu {

/// All are forward passes over images of two axes. The first layer's layout says where x is, and the projection's y.
struct ChainShape {
  /// A 1x1 convolution, or a network's first layer.
  std::optional<ConvolutionShape> expansion;
  /// It `has_narrow_groups`.
  ConvolutionShape window;
  /// A 1x1 convolution with stride 1.
  std::optional<ConvolutionShape> projection;
  /// After the bias of each.
  Nonlinearity after_expansion, after_window;
  /// Whether it also gives each image's sums of y over its pixels, as for squeeze-and-excitation. Not with a
  /// projection.
  bool sums_pixels = false;
};

struct ChainOperands {
  /// Filters are f32, and packed as for a `Convolution`. A bias may be null.
  struct Layer {
    const float *filters = nullptr, *bias = nullptr;
  };

  const float* x;
  Layer expansion, window;
  const float* projection_filters;
  const Epilogue& epilogue;  // the projection's
  float *y, *sums;
};

class LayerChain {
 public:
  /// Whether the layers' working sets fit the cache, and so many threads can share them with little repeated work.
  static bool suits(const ChainShape& shape, int threads);

  LayerChain(const ChainShape& shape, int threads);
  size_t scratch_bytes() const;
  void run(const ChainOperands& operands, void* scratch) const;

 private:
  struct Task {
    int64_t image, block, strip;
    Interval channels, lines;  // of the window's result
  };
  /// The A of a product: element [pixel, k] is at pixels[pixel] + depth[k].
  struct Patches {
    IndexMap pixels;
    std::vector<int64_t> depth;
    bool is_contiguous = true;
  };
  struct Worker;

  int64_t worker_floats() const;
  Task task_at(int64_t index) const;
  Interval channels_of(int64_t block) const;
  Interval lines_under(Interval lines) const;
  void run_task(const ChainOperands& operands, int64_t index, const Worker& worker, float* partial_sums) const;
  void expand(const ChainOperands& operands, const Task& task, Interval lines, float* ring) const;
  void slide(const ChainOperands& operands, const Task& task, const float* ring, const FloatRows& results) const;
  void project(const ChainOperands& operands, int64_t first_pixel, const FloatRows& strip, int worker) const;
  void multiply(BlockProduct product, const Patches& patches, Interval pixels, int64_t pitch,
                FunctionRef<void(Interval done)> finish) const;
  void add_partial_sums(float* partial_sums, float* sums) const;

  ChainShape shape_;
  Isa isa_;
  const Microkernels* kernels_;
  AxisSweep width_;
  LineKernel slide_line_;
  int threads_;
  int64_t grain_, blocks_, strips_;
  int64_t ring_lines_ = 0, pitch_ = 0;  // the ring and the strip have this pitch
  int64_t ring_floats_ = 0, strip_floats_ = 0;
  std::optional<PaddedImage> image_;
  int64_t origin_ = 0;
  Patches expanded_, projected_;
};

}  // namespace cotan::cpu
