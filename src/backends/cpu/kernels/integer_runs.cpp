// The register tiles that sum each run in 16 bits or in 32.
#include "backends/cpu/kernels/integer_runs.h"

#include <algorithm>
#include <bit>

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/integer_runs.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/integer_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

/// Calls `add(sum, multiply_pairs(left(row), right(column)), column)` on every sum of a tile.
template <class Vector, int Rows, int Vectors, class Left, class Right, class Add>
HWY_INLINE void outer_product(IntegerTile<Vector, Rows, Vectors>& tile, const Left& left, const Right& right,
                              const Add& add) {
  decltype(right(0)) rights[Vectors];
  COTAN_UNROLL
  for (int vector = 0; vector < Vectors; ++vector) rights[vector] = right(vector * kLanes);
  COTAN_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const auto factor = left(row);
    COTAN_UNROLL
    for (int vector = 0; vector < Vectors; vector += 2) {
      const int other = std::min(vector + 1, Vectors - 1);
      const auto first = computed_now(multiply_pairs(factor, rights[vector]));
      const auto second = other > vector ? computed_now(multiply_pairs(factor, rights[other])) : first;
      add(tile.sums[row][vector], first, vector * kLanes);
      if (other > vector) add(tile.sums[row][other], second, other * kLanes);
    }
  }
}

/// For each tile of a strip, a set of runs.
using TileRuns = uint32_t[kSlabColumns / kTileColumns];

template <class Body>
HWY_INLINE void for_each_run(uint32_t runs, const Body& body) {
  for (; runs != 0; runs &= runs - 1) body(int64_t{std::countr_zero(runs)});
}

/// A strip of a block. Each way of summing takes its own pass over the tiles, and so has all the registers.
template <int Rows, int Vectors>
class StripProduct {
 public:
  HWY_INLINE StripProduct(const IntegerBlock& block, const RunOperands& operands, uint64_t row, Walk walk)
      : block_(block),
        operands_(operands),
        first_run_(row / kStripRows * operands.strip_stride),
        a_(operands.a + first_run_),
        first_row_(row % kStripRows),
        sums_(block.sums + row * kSlabColumns),
        addend_(block.addend + row * block.addend_stride),
        addend_stride_(block.addend_stride),
        walk_(walk) {}

  HWY_INLINE void run() {
    TileRuns narrow, paired, wide;
    uint32_t any_narrow = 0, any_paired = 0, any_wide = 0;
    const uint32_t all = (1u << ceil_div(block_.a.depth, kRunDepth)) - 1;
    for_each_tile([&](int tile, int64_t column) COTAN_INLINE {
      const Excess excess = compare_bounds(column);
      any_wide |= wide[tile] = all & excess.peak;
      any_paired |= paired[tile] = all & ~excess.peak & excess.energy;
      any_narrow |= narrow[tile] = all & ~excess.peak & ~excess.energy;
    });
    if (any_wide) add_wide_runs(wide, any_wide);
    if (any_paired || addend_ != sums_) add_paired_runs(paired);
    if (any_narrow) add_narrow_runs(narrow);
  }

 private:
  using Sums = IntegerTile<Ints, Rows, Vectors>;
  /// The runs in which A exceeds what the weights allow.
  struct Excess {
    uint32_t energy = 0, peak = 0;
  };

  template <class Body>
  HWY_INLINE void for_each_tile(const Body& body) const {
    for (int tile = 0; tile * kTileColumns < block_.columns; ++tile) body(tile, tile * kTileColumns);
  }

  HWY_INLINE Excess compare_bounds(int64_t column) const {
    const auto* sizes = reinterpret_cast<const int16_t*>(operands_.a_bounds + first_run_);
    const auto* first =
        reinterpret_cast<const uint8_t*>(operands_.b_bounds) + column / kIntegerPanelColumns * block_.panel_bytes;
    const auto signs = [](Ints lanes) COTAN_INLINE { return bits_of(kInts, lanes < hn::Zero(kInts)); };
    Excess excess;
    for (int64_t run = 0; run * kRunDepth < block_.a.depth; run += kLanes) {
      Shorts allowed = load(reinterpret_cast<const int16_t*>(first) + 2 * run);
      COTAN_UNROLL
      for (int panel = 1; panel * kIntegerPanelColumns < Vectors * kLanes; ++panel)
        allowed =
            hn::Min(allowed, load(reinterpret_cast<const int16_t*>(first + panel * block_.panel_bytes) + 2 * run));
      const Ints margins = hn::BitCast(kInts, allowed - load(sizes + 2 * run));
      excess.energy |= signs(hn::ShiftLeft<16>(margins)) << run;
      excess.peak |= signs(margins) << run;
    }
    return excess;
  }

  HWY_INLINE const uint8_t* a_at(int64_t run) const {
    const uint8_t* a = reinterpret_cast<const uint8_t*>(a_ + run) + (Rows == kStripRows ? 0 : first_row_ * kRunDepth);
    return keep_in_register(a), a;
  }

  HWY_INLINE const int8_t* b_at(int64_t column, int64_t run) const {
    const auto* b =
        reinterpret_cast<const int8_t*>(block_.b) + offset_of_column(column, block_.panel_bytes) + run * kRunBytes;
    return keep_in_register(b), b;
  }

  HWY_INLINE Walk walk_at(int64_t column, int64_t run) const {
    return {walk_.at + offset_of_column(column, block_.panel_bytes) + run * (kRunDepth / kTurnDepth) * walk_.step,
            walk_.step};
  }

  HWY_INLINE int64_t depth_of(int64_t run) const { return std::min(kRunDepth, block_.a.depth - run * kRunDepth); }

  /// Calls `add_run(sums, column, run)` on each tile's runs, with its sums in registers.
  template <class AddRun>
  HWY_INLINE void add_in_registers(const TileRuns& runs, const AddRun& add_run) {
    for_each_tile([&](int tile, int64_t column) COTAN_INLINE {
      if (runs[tile] == 0 && addend_ == sums_) return;
      Sums sums;
      sums.load_from(addend_ + column, addend_stride_);
      for_each_run(runs[tile], [&](int64_t run) COTAN_INLINE { add_run(sums, column, run); });
      sums.store_to(sums_ + column);
    });
    addend_ = sums_, addend_stride_ = kSlabColumns;
  }

  /// Shifting B's 16-bit lanes right leaves its odd depths. For the even ones, it is read from one byte earlier.
  HWY_NOINLINE void add_wide_runs(const TileRuns& runs, uint32_t any) {
    alignas(kCacheLineBytes) int16_t wide[kMostRuns][Rows][kRunDepth];  // a row's even depths, and then its odd ones
    for_each_run(any, [&](int64_t run) COTAN_INLINE {
      const uint8_t* a = a_at(run);
      const PieceShorts offset = hn::Set(kPieceShorts, a_[run].offset[0]);
      COTAN_UNROLL
      for (int64_t at = 0; at < Rows * kRunDepth; at += kPieceBytes) {
        const WidePiece piece = widen_piece(a + at, offset);
        int16_t* to = wide[run][at / kRunDepth] + at % kRunDepth / 2;
        hn::StoreU(piece.even, kPieceShorts, to);
        hn::StoreU(piece.odd, kPieceShorts, to + kRunDepth / 2);
      }
    });
    const int64_t panel_bytes = block_.panel_bytes;
    add_in_registers(runs, [&](Sums& sums, int64_t first_column, int64_t run) COTAN_INLINE {
      const int16_t *a = reinterpret_cast<const int16_t*>(wide[run]), *const end = a + depth_of(run) / 2;
      const int8_t* b = b_at(first_column, run);
      Walk walk = walk_at(first_column, run);
      walk.step /= 2;
      do {
        walk.advance();
        COTAN_UNROLL
        for (int odd = 0; odd < 2; ++odd)
          outer_product(
              sums, [&](int row) COTAN_INLINE { return splat_quad(kShorts, a + (2 * row + odd) * (kRunDepth / 2)); },
              [&](int column) COTAN_INLINE {
                return hn::ShiftRight<8>(
                    hn::BitCast(kShorts, load(b + offset_of_column(column, panel_bytes) + odd - 1)));
              },
              [](Ints& sum, Ints term, int) COTAN_INLINE { accumulate(sum, term); });
        keep_in_register(a += kQuadDepth / 2), keep_in_register(b += kPanelLineBytes);
      } while (a != end);
    });
  }

  HWY_NOINLINE void add_paired_runs(const TileRuns& runs) {
    const int64_t panel_bytes = block_.panel_bytes;
    add_in_registers(runs, [&](Sums& sums, int64_t first_column, int64_t run) COTAN_INLINE {
      const uint8_t *a = a_at(run), *const end = a + depth_of(run);
      const int8_t* b = b_at(first_column, run);
      Walk walk = walk_at(first_column, run);
      walk.step /= 2;
      do {
        walk.advance();
        outer_product(
            sums, [&](int row) COTAN_INLINE { return splat_quad(kLeftBytes, a + row * kRunDepth); },
            [&](int column) COTAN_INLINE { return load(b + offset_of_column(column, panel_bytes)); },
            [](Ints& sum, Shorts term, int) COTAN_INLINE { accumulate_pairs(sum, term); });
        keep_in_register(a += kQuadDepth), keep_in_register(b += kPanelLineBytes);
      } while (a != end);
      if (!operands_.lane_sums) return;
      const Shorts offset = splat_quad(kShorts, a_[run].offset);
      const int16_t* lane_sums = operands_.lane_sums->runs[run] + 2 * first_column;
      sums.for_each([&](Ints& sum, int, int column)
                        COTAN_INLINE { accumulate(sum, multiply_pairs(load(lane_sums + 2 * column), offset)); });
    });
  }

  HWY_NOINLINE void add_narrow_runs(const TileRuns& runs) const {
    for_each_tile([&](int tile, int64_t column) COTAN_INLINE {
      for_each_run(runs[tile], [&](int64_t run) COTAN_INLINE { add_narrow_run(column, run); });
    });
  }

  /// A lane may wrap on the way, but it starts from the offset's share, and so ends at a sum that fits.
  HWY_INLINE void add_narrow_run(int64_t first_column, int64_t run) const {
    const uint8_t* a = a_at(run);
    const int8_t* b = b_at(first_column, run);
    const int64_t panel_bytes = block_.panel_bytes;
    Walk walk = walk_at(first_column, run);
    IntegerTile<Shorts, Rows, Vectors> lanes;
    const auto add_quad = [&](int quad, const auto& add) COTAN_INLINE {
      outer_product(
          lanes, [&](int row) COTAN_INLINE { return splat_quad(kLeftBytes, a + row * kRunDepth + quad * kQuadDepth); },
          [&](int column)
              COTAN_INLINE { return load(b + offset_of_column(column, panel_bytes) + quad * kPanelLineBytes); },
          add);
    };
    if (operands_.lane_sums) {
      const hn::ScalableTag<uint16_t> wrapping;
      const auto offset = splat_quad(wrapping, a_[run].offset);
      const int16_t* lane_sums = operands_.lane_sums->runs[run] + 2 * first_column;
      add_quad(0, [&](Shorts& lane, Shorts term, int column) COTAN_INLINE {
        lane = computed_now(term + hn::BitCast(kShorts, hn::BitCast(wrapping, load(lane_sums + 2 * column)) * offset));
      });
    } else {
      add_quad(0, [](Shorts& lane, Shorts term, int) COTAN_INLINE { lane = term; });
    }
    COTAN_UNROLL
    for (int quad = 1; quad < kRunDepth / kQuadDepth; ++quad) {
      if (quad % 2 == 1) walk.advance();
      add_quad(quad, [](Shorts& lane, Shorts term, int) COTAN_INLINE { accumulate(lane, term); });
    }
    int32_t* sums = sums_ + first_column;
    keep_in_register(sums);
    lanes.for_each([&](Shorts lane, int row, int column) COTAN_INLINE {
      int32_t* at = sums + row * kSlabColumns + column;
      store(sum_pairs(lane) + load(at), at);
    });
  }

  const IntegerBlock& block_;
  const RunOperands& operands_;
  int64_t first_run_;
  const StripRun* a_;
  int64_t first_row_;  // within the runs
  int32_t* sums_;
  const int32_t* addend_;  // which is `sums_` after the first pass
  int64_t addend_stride_;
  Walk walk_;
};

void multiply_by_runs(const IntegerBlock& block, const RunOperands& operands) {
  for_each_strip(block, [&](auto rows, auto vectors, int64_t row, Walk walk)
                            COTAN_INLINE { StripProduct<rows, vectors>(block, operands, row, walk).run(); });
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

void multiply_by_runs(Isa isa, const IntegerBlock& block, const RunOperands& operands) {
  COTAN_DISPATCH(isa, multiply_by_runs)(block, operands);
}

}  // namespace cotan::cpu
#endif
