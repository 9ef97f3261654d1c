// Covers a block of an f64 product with register tiles or with dot products, and makes the copies that feed the tiles.
//
// The tile has the registers of the f32 one, so its panels have half as many columns. Loops over strips, panels and
// matrices are inside the function of each size of tile, so a shallow or a tiny product pays for no calls.
#include "backends/cpu/kernels/f64_microkernel.h"

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/kernels/microkernel.h"
#include "backends/cpu/thread_pool.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/f64_microkernel.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/double_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

constexpr int kPanelVectors = kRegisters / 8;
constexpr int kPanelColumns = kPanelVectors * kDoubleLanes;
// With vectors as wide as a cache line, B is read faster than the hardware prefetches it. We ask this many rows ahead.
constexpr int kPanelLead = sizeof(Doubles) == kCacheLineBytes ? 8 : 0;

/// Reads the first `count` lanes, at least one and not all, and no memory beyond them. The others are zero.
HWY_INLINE Doubles load_first(const double* from, [[maybe_unused]] int64_t count) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  return load(from, count);
#else
  static_assert(kDoubleLanes == 2);
  return hn::IfThenElseZero(hn::FirstN(kDoubles, 1), hn::Set(kDoubles, *from));
#endif
}

/// The same for writing.
HWY_INLINE void store_first(Doubles value, double* to, [[maybe_unused]] int64_t count) {
#if HWY_TARGET == HWY_AVX3
  store(value, to, count);
#elif HWY_TARGET == HWY_AVX2  // whose masked store takes some twenty cycles on AMD cores
  const hn::Half<decltype(kDoubles)> half;
  if (count == 1) return void(*to = hn::GetLane(value));
  hn::StoreU(hn::LowerHalf(half, value), half, to);
  if (count == 3) to[2] = hn::GetLane(hn::UpperHalf(half, value));
#else
  *to = hn::GetLane(value);
#endif
}

/// Reads and writes a vector. Of a ragged one, only `count` lanes are in memory.
template <bool IsRagged>
struct Access {
  int64_t count;
  HWY_INLINE Doubles read(const double* from) const { return IsRagged ? load_first(from, count) : load(from); }
  HWY_INLINE void write(Doubles value, double* to) const {
    IsRagged ? store_first(value, to, count) : store(value, to);
  }
};

/// Calls `body(index, access)` for each vector of [0, count).
template <class Body>
HWY_INLINE void for_each_access(int64_t count, const Body& body) {
  int64_t index = 0;
  for (; index + kDoubleLanes <= count; index += kDoubleLanes) body(index, Access<false>{});
  if (index < count) body(index, Access<true>{count - index});
}

/// sum += a * b, leaving the sum in its register, as `accumulate` does.
HWY_INLINE void multiply_add(Doubles& sum, Doubles a, Doubles b) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  auto raw = sum.raw;
  asm volatile("vfmadd231pd %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
  sum.raw = raw;
#else
  sum = hn::MulAdd(a, b, sum);
#endif
}

HWY_INLINE void finish_element(const F64Operands& in, double sum, double& c) {
  c = in.adds ? in.alpha * sum + c : in.alpha * sum;
}

/// Finishes a tile whose columns are not adjacent in C, from sums in memory.
HWY_NOINLINE void finish_scattered(const StridedProduct& p, const F64Operands& in, const double* sums, int rows,
                                   int64_t columns, double* c) {
  for (int64_t j = 0; j < columns; ++j)
    for (int i = 0; i < rows; ++i) finish_element(in, sums[i * kPanelColumns + j], c[i * p.c.row + j * p.c.column]);
}

/// Rows by Vectors sums, which stay in registers.
template <int Rows, int Vectors, bool IsRagged>
struct Tile {
  Access<IsRagged> access;
  Doubles sums[Rows][Vectors];

  template <class Body>
  HWY_INLINE void for_each(const Body& body) {
    COTAN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      COTAN_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) body(sums[row][vector], row, vector * kDoubleLanes);
    }
  }

  HWY_INLINE void add_outer_product(const double* const* a, int64_t offset, const double* b) {
    Doubles right[Vectors];
    COTAN_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) right[vector] = access.read(b + vector * kDoubleLanes);
    COTAN_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Doubles left = hn::Set(kDoubles, a[row][offset]);
      COTAN_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) multiply_add(sums[row][vector], left, right[vector]);
    }
  }

  /// Meanwhile the largest tile fetches the row of A that lies `ahead` of its first, and its own part of C.
  HWY_INLINE void multiply(const StridedProduct& p, const double* const* a, const double* b, int64_t ahead,
                           const double* c) {
    for_each([](Doubles& sum, int, int) COTAN_INLINE { sum = hn::Zero(kDoubles); });
    const int64_t a_step = p.a.column, b_step = p.b.row;
    int64_t offset = 0, left = p.depth;
    if constexpr (Rows == kStripRows && Vectors == kPanelVectors) {
      constexpr int kUnroll = 4, kDeep = 32;
      if (left >= kDeep)
        for_each([&](Doubles, int row, int j) COTAN_INLINE { __builtin_prefetch(c + row * p.c.row + j); });
      for (const double* const next = a[0] + ahead; left >= kUnroll; left -= kUnroll) {
        __builtin_prefetch(next + offset, 0, 2);
        COTAN_UNROLL
        for (int step = 0; step < kUnroll; ++step, offset += a_step, b += b_step) {
          asm("" : "+r"(offset), "+r"(b));  // or each step gets pointers of its own, and there are too few registers
          COTAN_UNROLL
          for (int j = 0; kPanelLead > 0 && j < kPanelColumns; j += kDoubleLanes)
            __builtin_prefetch(b + kPanelLead * b_step + j);
          add_outer_product(a, offset, b);
        }
      }
    }
    for (; left > 0; --left, offset += a_step, b += b_step) add_outer_product(a, offset, b);
  }

  HWY_INLINE void finish(const StridedProduct& p, const F64Operands& in, double* c) {
    if (p.c.column != 1) [[unlikely]] {
      double spilled[Rows][kPanelColumns];
      for_each([&](Doubles sum, int row, int j) COTAN_INLINE { store(sum, &spilled[row][j]); });
      return finish_scattered(p, in, spilled[0], Rows, IsRagged ? access.count : Vectors * kDoubleLanes, c);
    }
    const int64_t pitch = p.c.row;
    const Doubles alpha = hn::Set(kDoubles, in.alpha);
    if (in.adds) {
      for_each([&](Doubles& sum, int row, int j)
                   COTAN_INLINE { sum = hn::MulAdd(alpha, sum, access.read(c + row * pitch + j)); });
    } else {
      for_each([&](Doubles& sum, int, int) COTAN_INLINE { sum *= alpha; });
    }
    for_each([&](Doubles sum, int row, int j) COTAN_INLINE { access.write(sum, c + row * pitch + j); });
  }
};

/// Some strips of each matrix, from a column on.
struct Strips {
  int64_t first, end, column;
};

/// Covers as many columns as it can with tiles of one size, and passes the rest to the next narrower one.
template <int Rows, int Vectors = kPanelVectors, bool IsRagged = false>
HWY_NOINLINE void cover(const StridedProduct& p, const F64Operands& in, TilePitches pitches, Strips strips) {
  constexpr int64_t kWidth = Vectors * kDoubleLanes;
  const int64_t columns = p.columns - strips.column, tiles = IsRagged ? 1 : columns / kWidth;
  const int64_t in_b = strips.column / kPanelColumns * pitches.b_panel + strips.column % kPanelColumns;
  for (int64_t matrix = 0; tiles > 0 && matrix < p.matrices; ++matrix) {
    for (int64_t strip = strips.first; strip < strips.end; ++strip) {
      const double *a[Rows], *b = in.b + p.b.at(matrix, 0, 0) + in_b;
      COTAN_UNROLL
      for (int row = 0; row < Rows; ++row)
        keep_in_register(a[row] = in.a + p.a.at(matrix, row, 0) + strip * pitches.a_strip);
      double* c = in.c + p.c.at(matrix, strip * kStripRows, strips.column);
      for (int64_t index = 0; index < tiles; ++index, b += pitches.b_panel, c += kWidth * p.c.column) {
        Tile<Rows, Vectors, IsRagged> tile;
        tile.access.count = columns;
        tile.multiply(p, a, b, pitches.a_strip + std::min<int64_t>(index, Rows - 1) * p.a.row, c);
        tile.finish(p, in, c);
      }
    }
  }
  if constexpr (!IsRagged) {
    strips.column += tiles * kWidth;
    if (strips.column < p.columns) cover<Rows, std::max(Vectors / 2, 1), Vectors == 1>(p, in, pitches, strips);
  }
}

void multiply_tiles(const StridedProduct& p, const F64Operands& in, TilePitches pitches) {
  constexpr decltype(&cover<1>) kByRows[kStripRows] = {nullptr, cover<1>, cover<2>, cover<3>, cover<4>, cover<5>};
  const int64_t whole = p.rows / kStripRows, rest = p.rows % kStripRows;
  if (whole > 0) cover<kStripRows>(p, in, pitches, {.first = 0, .end = whole});
  if (rest > 0) kByRows[rest](p, in, pitches, {.first = whole, .end = whole + 1});
}

/// The products of some rows of A with one column of B. `Chains` sums for each row hide the latency of a multiply-add.
template <int Rows, int Chains>
HWY_INLINE void dot_rows(const StridedProduct& p, const F64Operands& in, const double* a, const double* b, double* c) {
  const int64_t pitch = p.a.row, depth = p.depth;
  Tile<Rows, Chains, false> tile;
  tile.for_each([](Doubles& sum, int, int) COTAN_INLINE { sum = hn::Zero(kDoubles); });
  int64_t k = 0;
  for (; k + Chains * kDoubleLanes <= depth; k += Chains * kDoubleLanes) {
    tile.for_each([&](Doubles& sum, int row, int j)
                      COTAN_INLINE { sum = hn::MulAdd(load(a + row * pitch + k + j), load(b + k + j), sum); });
  }
  COTAN_UNROLL
  for (int row = 0; row < Rows; ++row, a += pitch) {
    Doubles sum = tile.sums[row][0];
    COTAN_UNROLL
    for (int chain = 1; chain < Chains; ++chain) sum += tile.sums[row][chain];
    int64_t rest = k;
    for (; rest + kDoubleLanes <= depth; rest += kDoubleLanes) sum = hn::MulAdd(load(a + rest), load(b + rest), sum);
    if (rest < depth) sum = hn::MulAdd(load_first(a + rest, depth - rest), load_first(b + rest, depth - rest), sum);
    finish_element(in, hn::GetLane(hn::SumOfLanes(kDoubles, sum)), c[row * p.c.row]);
  }
}

void multiply_dots(const StridedProduct& p, const F64Operands& in) {
  constexpr int kRowsAtOnce = 4;
  for (int64_t matrix = 0; matrix < p.matrices; ++matrix) {
    for (int64_t row = 0; row < p.rows;) {
      const bool has_several = row + kRowsAtOnce <= p.rows;
      const double* const a = in.a + p.a.at(matrix, row, 0);
      for (int64_t column = 0; column < p.columns; ++column) {
        const double* const b = in.b + p.b.at(matrix, 0, column);
        double* const c = in.c + p.c.at(matrix, row, column);
        has_several ? dot_rows<kRowsAtOnce, 2>(p, in, a, b, c) : dot_rows<1, 4>(p, in, a, b, c);
      }
      row += has_several ? kRowsAtOnce : 1;
    }
  }
}

void multiply_across(const StridedProduct& p, const F64Operands& in) {
  const int64_t matrices = p.matrices, depth = p.depth, a_step = p.a.column, b_step = p.b.row;
  const Doubles alpha = hn::Set(kDoubles, in.alpha);
  const bool adds = in.adds;
  for (int64_t row = 0; row < p.rows; ++row) {
    for (int64_t column = 0; column < p.columns; ++column) {
      const double *const a = in.a + p.a.at(0, row, 0), *const b = in.b + p.b.at(0, 0, column);
      double* const c = in.c + p.c.at(0, row, column);
      for_each_access(matrices, [&](int64_t at, auto access) COTAN_INLINE {
        Doubles sum = hn::MulAdd(access.read(a + at), access.read(b + at), hn::Zero(kDoubles));
        for (int64_t k = 1; k < depth; ++k)
          sum = hn::MulAdd(access.read(a + k * a_step + at), access.read(b + k * b_step + at), sum);
        access.write(adds ? hn::MulAdd(alpha, sum, access.read(c + at)) : alpha * sum, c + at);
      });
    }
  }
}

void add_scaled(double factor, const double* from, int64_t count, double* to) {
  const Doubles factors = hn::Set(kDoubles, factor);
  for_each_access(count, [&](int64_t at, auto access) COTAN_INLINE {
    access.write(hn::MulAdd(factors, access.read(from + at), access.read(to + at)), to + at);
  });
}

/// Fills each pair of lanes from its own address.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_pairs(Tag tag, const double* from, int64_t stride) {
  if constexpr (hn::MaxLanes(Tag()) == 2) {
    return hn::LoadU(tag, from);
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, load_pairs(half, from + hn::MaxLanes(half) / 2 * stride, stride),
                       load_pairs(half, from, stride));
  }
}

/// Copies `rows` of one panel, of which `columns` exist.
template <int Width>
HWY_INLINE void copy_panel(const double* from, const MatrixPlaces& places, int64_t rows, int64_t columns, double* to) {
  const hn::CappedTag<double, Width % kDoubleLanes == 0 ? kDoubleLanes : 2> tag;
  constexpr int kStep = hn::MaxLanes(decltype(tag)());
  const int64_t row = places.row, column = places.column;
  int64_t k = 0;
  if (columns == Width && column == 1) {
    for (; k < rows; ++k) {
      COTAN_UNROLL
      for (int j = 0; j < Width; j += kStep) hn::StoreU(hn::LoadU(tag, from + k * row + j), tag, to + k * Width + j);
    }
  } else if (columns == Width && row == 1) {
    for (; k + 2 <= rows; k += 2) {
      COTAN_UNROLL
      for (int j = 0; j < Width; j += kStep) {
        const auto even = load_pairs(tag, from + j * column + k, 2 * column);
        const auto odd = load_pairs(tag, from + (j + 1) * column + k, 2 * column);
        hn::StoreU(hn::InterleaveLower(tag, even, odd), tag, to + k * Width + j);
        hn::StoreU(hn::InterleaveUpper(tag, even, odd), tag, to + (k + 1) * Width + j);
      }
    }
  }
  for (; k < rows; ++k)
    for (int64_t j = 0; j < columns; ++j) to[k * Width + j] = from[k * row + j * column];
}

template <int Width>
void copy_panels(const PanelCopy& copy) {
  // Adjacent columns are read along several rows at a time, whose cache misses overlap, while the next are fetched.
  constexpr int64_t kRowsAtOnce = 8;
  const auto [from, places, matrices, depth, columns, to] = copy;
  const int64_t rows_at_once = places.column == 1 ? kRowsAtOnce : depth;
  for (int64_t matrix = 0; matrix < matrices; ++matrix) {
    double* const panels = to + matrix * depth * round_up(columns, Width);
    for (int64_t k = 0; k < depth; k += rows_at_once) {
      for (int64_t j = 0; j < columns; j += Width) {
        const double* const corner = from + places.at(matrix, k, j);
        for (int64_t ahead = rows_at_once; ahead < std::min(2 * rows_at_once, depth - k); ++ahead)
          __builtin_prefetch(corner + ahead * places.row);
        copy_panel<Width>(corner, places, std::min(rows_at_once, depth - k), std::min<int64_t>(Width, columns - j),
                          panels + j * depth + k * Width);
      }
    }
  }
}

const F64Microkernels& table() {
  static constexpr F64Microkernels kTable{.lanes = kDoubleLanes,
                                          .panel_columns = kPanelColumns,
                                          .multiply_tiles = multiply_tiles,
                                          .multiply_dots = multiply_dots,
                                          .multiply_across = multiply_across,
                                          .add_scaled = add_scaled,
                                          .copy_panels = copy_panels<kPanelColumns>,
                                          .copy_strips = copy_panels<kStripRows>};
  return kTable;
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

const F64Microkernels& f64_microkernels(Isa isa) { return COTAN_DISPATCH(isa, table)(); }

}  // namespace cotan::cpu
#endif
