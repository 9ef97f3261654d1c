// The loops that join and interleave the parts of a matrix.
#include "backends/cpu/kernels/joined_rows.h"

#include <algorithm>

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/joined_rows.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

// So many rows share each load of a column's numbers.
constexpr int kRowsAtOnce = 4;

/// Maps `Rows` rows of a part, whose first column is `column` of the whole.
template <int Rows>
HWY_INLINE void map_rows(RowPart part, const ColumnMap& map, int64_t column, float* to, int64_t pitch) {
  const float *const centres = map.centre, *const scales = map.scale, *const shifts = map.shift;
  const Floats low = splat(map.nonlinearity.low), high = splat(map.nonlinearity.high);
  for_each_vector(part.columns, [&](int64_t at, auto lanes) COTAN_INLINE {
    // The numbers that stand in for missing ones change nothing, not even the sign of a zero.
    const Floats centre = centres ? load(centres + column + at, lanes) : zeros();
    const Floats scale = scales ? load(scales + column + at, lanes) : splat(1.f);
    const Floats shift = shifts ? load(shifts + column + at, lanes) : splat(-0.f);
    COTAN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const float* const from = part.data + row * part.pitch + at;
      __builtin_prefetch(from + 2 * Rows * part.pitch);
      const Floats mapped = hn::MulAdd(load(from, lanes) - centre, scale, shift);
      store(at_most(at_least(mapped, low), high), to + row * pitch + at, lanes);
    }
  });
}

void join_rows(std::span<const RowPart> parts, const ColumnMap& map, const ResultBlock& block, float* to,
               int64_t pitch) {
  int64_t start = 0;  // of each part in turn
  for (const RowPart& whole : parts) {
    const int64_t begin = std::max(start, block.first_column);
    const int64_t end = std::min(start + whole.columns, block.first_column + block.columns);
    const auto part_from = [&](int64_t row) {
      return RowPart{whole.data + (block.first_row + row) * whole.pitch + begin - start, end - begin, whole.pitch};
    };
    if (begin < end) {
      float* const corner = to + begin - block.first_column;
      int64_t row = 0;
      for (; row + kRowsAtOnce <= block.rows; row += kRowsAtOnce)
        map_rows<kRowsAtOnce>(part_from(row), map, begin, corner + row * pitch, pitch);
      for (; row < block.rows; ++row) map_rows<1>(part_from(row), map, begin, corner + row * pitch, pitch);
    }
    start += whole.columns;
  }
}

void interleave_rows(std::span<const RowPart> parts, int64_t first_row, int64_t rows, float* to) {
  const int64_t count = std::ssize(parts), columns = parts[0].columns;
  for (int64_t row = first_row; row < first_row + rows; ++row) {
    float* const result = to + row * count * columns;
    const auto source = [&](int64_t part) { return parts[part].data + row * parts[part].pitch; };
    if (count == 2 && columns >= kLanes) {
      const float *const even = source(0), *const odd = source(1);
      for (int64_t column = 0; column < columns; column += kLanes) {
        const int64_t at = std::min(column, columns - kLanes);  // the last vector overlaps the one before it
        hn::StoreInterleaved2(load(even + at), load(odd + at), kFloats, result + 2 * at);
      }
    } else {
      for (int64_t part = 0; part < count; ++part) {
        const float* const from = source(part);
        for (int64_t column = 0; column < columns; ++column) result[column * count + part] = from[column];
      }
    }
  }
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

void join_rows(Isa isa, std::span<const RowPart> parts, const ColumnMap& map, const ResultBlock& block, float* to,
               int64_t pitch) {
  COTAN_DISPATCH(isa, join_rows)(parts, map, block, to, pitch);
  map.nonlinearity.activation({to, block.rows, block.columns, pitch});
}

void interleave_rows(Isa isa, std::span<const RowPart> parts, int64_t first_row, int64_t rows, float* to) {
  COTAN_DISPATCH(isa, interleave_rows)(parts, first_row, rows, to);
}

}  // namespace cotan::cpu
#endif
