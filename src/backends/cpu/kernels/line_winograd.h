// Convolution of stride 1 along one axis, with three taps or more and any dilation, by Winograd's minimal filtering.
//
// The pixels that are a dilation apart form a line, on which the convolution is a plain one. A tile of four results
// takes 6, 7 or 8 products for 3, 4 or 5 taps. A longer filter is cut into pieces of four taps. What its next piece
// reads is just what the next tile's first piece does, so each tile is transformed once, and the pieces only make the
// products deeper:
//
//     a line       ····┊····┊····┊····┊···                  for each point:
//     tile 0       ├──────┤                                 product[tile t] = the sum over pieces j of
//     tile 1            ├──────┤                                              input[tile t + j] filter[piece j]
//     tile 2                 ├──────┤
//
// Filters are transformed in cache, as they are needed. So they are stored at their own size, and exactly as for
// `ImplicitGemm`: a model may change between the two with the length of its input, and pack nothing again.
#pragma once

#include "backends/cpu/kernels/implicit_gemm.h"
#include "backends/cpu/kernels/line_transforms.h"

namespace cotan::cpu {

class LineWinograd {
 public:
  /// Whether it applies, and is clearly quicker than the plain sum.
  static bool suits(const ConvolutionShape& shape);

  LineWinograd(const ConvolutionShape& shape, ConvolutionPass pass, bool weights_are_packed, DType weight_type,
               int threads);
  const char* name() const { return "winograd 1-D"; }
  int64_t scratch_floats() const { return threads_ * worker_floats_ + (weights_are_packed_ ? 0 : packed_floats()); }
  void run(const float* source, const float* weights, float* result, const Epilogue& epilogue, float* scratch) const;

  /// The plan whose packed weights it reads.
  const ImplicitGemm& plain() const { return plain_; }
  int64_t packed_floats() const { return plain_.packed_floats(); }
  void pack_weights(const void* weights, float* packed) const { plain_.pack_weights(weights, packed); }
  void unpack_weights(const float* packed, void* weights) const { plain_.unpack_weights(packed, weights); }

 private:
  /// Either pass as a forward one: result i is the sum over t of source[first + i + t * dilation] times a tap.
  struct Lines {
    Lines(const ConvolutionShape& shape, ConvolutionPass pass);
    /// An estimate for one core.
    double cycles(int64_t lanes) const;
    /// The depth of a point's product, in pieces. A last piece that is short has nothing at infinity.
    int64_t pieces_at(int64_t point) const { return point + 1 < points ? pieces : taps / piece_taps; }
    /// The pixels that so many tiles read.
    int64_t span(int64_t count) const { return (count + pieces - 2) * kLineTile + points; }
    Interval positions_of(Interval run) const {
      return {run.begin * kLineTile * dilation, run.end * kLineTile * dilation};
    }
    /// The rows of the result from a position in the first of some images to one in the last.
    Interval rows_of(Interval some, Interval positions) const {
      return {some.begin * result_length + positions.begin,
              (some.end - 1) * result_length + std::min(positions.end, result_length)};
    }
    LinePlace source_place(int64_t image, int64_t phase, Interval run) const;
    LinePlace result_place(int64_t image, int64_t phase, Interval run) const;

    int64_t images, source_length, result_length, source_channels, result_channels;
    int64_t first, taps, dilation;
    bool flips;  ///< Whether the weights hold the taps from last to first.
    int64_t piece_taps, pieces, points;
    int64_t phases, tiles;  ///< The lines in an image, and the tiles in a line.
  };

  /// The tiles that are multiplied together: the same run of them from each of some lines.
  struct Block {
    Interval images, phases, run;

    int64_t lines() const { return (images.end - images.begin) * (phases.end - phases.begin); }
    int64_t length() const { return run.end - run.begin; }
    int64_t image_of(int64_t line) const { return images.begin + line / (phases.end - phases.begin); }
    int64_t phase_of(int64_t line) const { return phases.begin + line % (phases.end - phases.begin); }
  };
  struct Task;

  void choose_blocks();
  void lay_out_scratch();
  Block block_at(int64_t index) const;
  Interval channels_of(int64_t depth_block) const;
  PointRows inputs_of(const Task& task, Interval channels) const;
  const void* taps_of(const Task& task, int64_t panel, int64_t channel) const;
  void run_task(Task& task, Interval panels) const;
  void transform_inputs(Task& task) const;
  bool transform_filters(const Task& task, int64_t panel, Interval channels) const;
  void find_next_pixels(Task& task) const;
  bool multiply(Task& task, int64_t panel, float* products) const;
  void finish(const Task& task, Interval columns, bool has_wild_filters) const;
  void sum_directly(const Task& task, int64_t line, int64_t tile, Interval columns) const;
  void report(const Task& task, Interval columns) const;

  Lines lines_;
  ImplicitGemm plain_;
  const Microkernels* kernels_;
  const HalfMicrokernels* half_kernels_;  // null if the weights are f32
  const LineTransforms* transforms_;
  bool weights_are_packed_;
  bool prefetches_pixels_;  // since they fit L2, and there is little work for each
  int threads_;
  int64_t panels_, block_panels_, column_parts_;
  int64_t image_blocks_, phase_blocks_, run_blocks_, depth_blocks_;
  // A worker's scratch is the points of its inputs, products and filters, and then room for any one of: the sizes of a
  // line's pixels, the taps of a panel in f32, and a tile's pixels.
  int64_t input_rows_, input_floats_, product_floats_, filter_floats_;  // for one point
  int64_t worker_floats_;
};

}  // namespace cotan::cpu
