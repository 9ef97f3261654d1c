// Convolution of a batch of images so small that the weights outweigh them, and that many taps meet only padding.
//
// Each pair of pixels that a tap joins is a link of a `LinkedTiles`, so padding costs nothing. The weights are neither
// packed nor transformed: the images are transposed instead.
//
//     pass               a tile for each   its rows          its lanes         its depth
//     forward            pixel of y        channels of y     images            channels of x
//     input gradient     pixel of dx       channels of dx    images            channels of dy
//     weight gradient    tap               channels of x     channels of dy    images
#pragma once

#include <vector>

#include "backends/cpu/kernels/convolution.h"
#include "backends/cpu/kernels/linked_tile.h"

namespace cotan::cpu {

/// The links of a row of tiles, tile by tile.
struct LinkTable {
  std::vector<Link> links;
  std::vector<int64_t> counts;
};

/// For weights that are not packed.
class SmallImages {
 public:
  static bool suits(const ConvolutionShape& shape);

  SmallImages(const ConvolutionShape& shape, ConvolutionPass pass, int threads);
  const char* name() const { return "small images"; }
  int64_t scratch_floats() const { return panels_ * panel_floats() + threads_ * worker_floats(); }
  void run(const float* source, const float* weights, float* result, const Epilogue& epilogue, float* scratch) const;

 private:
  struct Image {
    int64_t pixels, channels;
  };
  /// The weights that one strip of the result's channels reads for one block of the source's.
  struct Block {
    Interval rows, depth;
  };

  int64_t panel_floats() const { return source_.pixels * source_.channels * kLinkedColumns; }
  int64_t worker_floats() const;
  Interval strips_of(int64_t task) const { return part_of({0, strips_}, parts_, task % parts_); }
  Interval rows_of(Interval strips) const;
  Block block_at(int64_t strip, int64_t first_depth) const;
  Fetcher fetcher_of(const float* weights, const Block& block) const;
  void transpose_source(const float* source, float* panels) const;
  void multiply(int64_t task, const float* panel, const float* weights, float* sums) const;
  void finish(int64_t task, const float* sums, float* result, const Epilogue& epilogue) const;

  bool is_forward_;
  Image source_, result_;
  int64_t batch_, taps_, depth_block_, panels_, strips_;
  LinkTable table_;
  int threads_;
  int64_t parts_;  // of the strips. A task is one of those, for one panel of images.
  Isa isa_;
};

class SmallImagesWeightGradient {
 public:
  static bool suits(const ConvolutionShape& shape);

  SmallImagesWeightGradient(const ConvolutionShape& shape, int threads);
  const char* name() const { return "small images"; }
  int64_t scratch_floats() const { return shape_.in_channels * pitch_ + threads_ * worker_floats(); }
  void run(const float* x, const float* dy, float* dweights, float* scratch) const;

 private:
  int64_t panel_floats() const { return output_pixels(shape_.window) * shape_.batch * kLinkedColumns; }
  int64_t worker_floats() const;
  void copy_panel(const float* dy, Interval columns, float* panel) const;
  void multiply(const float* x, const float* panel, Interval rows, Interval columns, float* sums,
                float* dweights) const;

  ConvolutionShape shape_;
  int64_t pitch_;  // between the channels of the transposed x
  LinkTable table_;
  int threads_;
  Isa isa_;
};

}  // namespace cotan::cpu
