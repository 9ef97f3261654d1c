// The vector code of products with block-quantized weights, in integers: x is rounded to 8 or 16 bits in each unit.
#pragma once

#include "backends/cpu/kernels/code_panels.h"
#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/streams.h"
#include "backends/cpu/platform.h"

namespace cotan::cpu {

/// The 32 values of a row of x that meet a unit of codes. Where units are not split, the first half's sums cover both.
template <class Code>
struct RoundedUnit {
  Code codes[kUnitCodes];  ///< In 16 bits, each quad's are in the order of `QuadPairs`.
  float scale;             ///< Turns a sum of codes times levels into a sum of values times levels.
  float sums[2];           ///< Of the rounded values.
  float zero_terms[2];     ///< Those times minus the zero of the levels.
  int32_t starts[2];       ///< What sums of products start from, in `BytePairs` and `CrossedPairs`.
};

/// Bytes of which each pair has a further scale, such that its codes add up to at most 127 either way.
struct PairScaledUnit : RoundedUnit<int8_t> {
  uint8_t pair_scales[kUnitCodes];  ///< Each is followed by a zero, and so is read as 16 bits.
};

/// The integers that a kernel multiplies by. A code's level, less the matrix's zero, is (integer - center) * step -
/// zero.
struct IntegerLevels {
  float step = 1, zero = 0;
  int center = 0;
  int largest = 0;                                ///< Of the integers' magnitudes.
  std::array<uint8_t, 16> low_bytes, high_bytes;  ///< A codebook's integers.
};

/// Rows of x, rounded. They lie in strips, of which a kernel takes one at a time: [chunk][strip][unit][row].
struct RoundedRows {
  const void* units;
  int64_t chunk_stride;  ///< In units.
  int64_t strips;
};

/// A chunk of some rows of W, in the form that the register tile reads. It stays in L1.
struct alignas(kCacheLineBytes) StagedChunk {
  uint8_t bytes[22 << 10];
};

/// Bytes to prefetch, in the one or two panels that a tile spans.
struct Upcoming {
  const uint8_t *first, *second;
  int64_t bytes;
};

/// The kernels for one coding of the weights and one width of x.
struct RoundedKernels {
  IntegerLevels levels;
  int code_bits;  ///< Of x.
  int64_t unit_bytes;
  int64_t tile_rows, tile_columns;

  /// Rounds a row of x. Its units of one chunk are `unit_stride` units apart.
  void (*round)(const CodePanels& panels, const IntegerLevels& levels, const float* row, void* units,
                int64_t unit_stride, int64_t chunk_stride);
  /// sums[panel][row][16] = x W^T, for up to `kStreams` panels and strips of one row. It reads the codes where they
  /// lie.
  void (*multiply_panels)(const CodePanels& coding, const IntegerLevels& levels, std::span<const uint8_t* const> panels,
                          const RoundedRows& x, float* sums);
  /// Unpacks a chunk of `tile_columns` rows of W.
  void (*stage)(const CodePanels& panels, const IntegerLevels& levels, const uint8_t* packed, int64_t first_row,
                int64_t chunk, StagedChunk& staged);
  /// sums[row][tile_columns] += that chunk's part of x W^T, for strips of `tile_rows`. Null where the f32 product is as
  /// quick.
  void (*multiply_tiles)(const CodePanels& panels, const StagedChunk& staged, int64_t chunk, const RoundedRows& x,
                         const Upcoming& upcoming, float* sums);

  /// Stores those sums, or those of several tiles that are `tile_stride` apart, through the epilogue but for its
  /// callback.
  using Finish = void(const float* sums, int64_t tile_stride, const ResultBlock& block, const Epilogue& epilogue,
                      float* y, int64_t columns);
  Finish *finish_panel, *finish_tiles;
};

RoundedKernels rounded_kernels(Isa isa, const CodePanels& panels, int activation_bits);

}  // namespace cotan::cpu
