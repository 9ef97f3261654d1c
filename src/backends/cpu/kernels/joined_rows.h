// Reading the parts of a concat of channels where they lie, into rows that are joined, normalised or shuffled.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/kernels/activation_rows.h"
#include "backends/cpu/kernels/epilogue.h"

namespace cotan::cpu {

/// Some columns of the joined matrix.
struct RowPart {
  const float* data;
  int64_t columns, pitch;
};

/// y = nonlinearity((x - centre) * scale + shift), with a number for each column. Any of the three may be null.
struct ColumnMap {
  const float *centre = nullptr, *scale = nullptr, *shift = nullptr;
  Nonlinearity nonlinearity;
};

/// Writes a block of the parts side by side, through the map. `to` is the block's corner.
void join_rows(Isa isa, std::span<const RowPart> parts, const ColumnMap& map, const ResultBlock& block, float* to,
               int64_t pitch);

/// Writes dense rows that take a column from each of the parts in turn. The parts are equally wide. `to` is row 0.
void interleave_rows(Isa isa, std::span<const RowPart> parts, int64_t first_row, int64_t rows, float* to);

}  // namespace cotan::cpu
