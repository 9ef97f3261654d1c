// The integer block product where there is no dot-product instruction, for all but deep layers of small values.
//
// `pmaddubsw` adds two products into a 16-bit lane. If the elements of A that share a lane are small enough together,
// it cannot overflow whatever the weights are. So the few that are too large are taken out of A, and multiplied one by
// one. Every tile then does the same thing, with no test and no branch.
//
//   a turn of a row     3  0  9 200 | 12  0 70  5         the lanes hold (3 0 12 0) and (9 200 70 5)
//   trimmed             3  0  9   0 | 12  0 70  5         and the outlier 200
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cpu/kernels/integer_block.h"

namespace cotan::cpu {

/// Four rows of sums leave half the registers to the two quads of a turn.
inline constexpr int64_t kTrimmedStripRows = 4;

/// An element of A less its zero point.
struct Outlier {
  int32_t depth;
  int16_t row, value;  // the row is counted from the start of its band
};

/// A block of A less its zero point, with zeros in place of the outliers. The caller provides the memory.
struct TrimmedRows {
  uint8_t* data;
  int64_t stride;        // at least whole runs
  int32_t* row_offsets;  // to be added to each row's sums
  uint32_t* excesses;    // room for `most_excesses`
  Outlier* outliers;     // room for `most_outliers`
  int32_t* band_starts;  // each band's first outlier, and then their count
  int lane_quads = 0;    // how many quads are summed in 16 bits: 2 or 1, or 0 if A was not trimmed
};

/// While a band is trimmed, it has a word for each piece of 16 bytes or more. So many of those are scanned at once.
inline constexpr int64_t kScannedPieces = 64;
constexpr int64_t most_excesses(int64_t rows, int64_t depth) {
  return std::min(rows, kBandRows) * (depth / 16 + 1) + kScannedPieces;
}
constexpr int64_t most_outliers(int64_t rows, int64_t depth) { return rows * ceil_div(depth, kTurnDepth) / 2; }

/// Fills `trimmed`, unless there would be so many outliers that multiplying by `columns` is quicker otherwise.
void trim_rows(Isa isa, const ByteRows& rows, int64_t columns, TrimmedRows& trimmed);

/// `block.a` is part of a band of `trimmed`. With the last chunk, this also adds that band's outliers.
struct TrimmedBand {
  const TrimmedRows& trimmed;
  int64_t first_row, first_depth;
  bool is_last_chunk;
};

void multiply_trimmed(Isa isa, const IntegerBlock& block, const TrimmedBand& band);

}  // namespace cotan::cpu
