// Measures runs of A, and sums each in 16 bits or in 32.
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

// A row's run is read in pieces: vectors that are no longer than it.
using PieceTag = hn::CappedTag<uint8_t, kRunDepth>;
using PieceShorts = hn::Vec<hn::Repartition<int16_t, PieceTag>>;
constexpr PieceTag kPiece;
constexpr hn::Repartition<int16_t, PieceTag> kPieceShorts;
constexpr hn::Repartition<uint32_t, PieceTag> kPieceQuads;
constexpr int64_t kPieceBytes = hn::MaxLanes(kPiece);

/// A piece's bytes at even and at odd depths, less the zero point.
struct WidePiece {
  PieceShorts even, odd;
};

HWY_INLINE WidePiece widen_piece(const uint8_t* from, PieceShorts zero_point) {
  const auto both = hn::BitCast(hn::Repartition<hwy::MakeWide<LeftByte>, PieceTag>(), hn::LoadU(kPiece, from));
  PieceShorts even = hn::And(hn::BitCast(kPieceShorts, both), hn::Set(kPieceShorts, 255));
  if (std::is_signed_v<LeftByte>) even = hn::ShiftRight<8>(hn::ShiftLeft<8>(even));
  return {even - zero_point, hn::BitCast(kPieceShorts, hn::ShiftRight<8>(both)) - zero_point};
}

/// Combines the 128-bit blocks of a piece.
template <class Vector, class Combine>
HWY_INLINE auto fold_blocks(Vector value, const Combine& combine) {
  if constexpr (sizeof(Vector) > 16)
    return combine(hn::LowerHalf(value), hn::UpperHalf(hn::Half<hn::DFromV<Vector>>(), value));
  else
    return value;
}

/// For each half of each quad, the sum of two squares in units of energy, rounded down.
HWY_INLINE auto energies_of(const uint8_t* row, PieceShorts zero_point) {
  static_assert(RunBounds::kEnergyUnit == 2 << 4);
  const hn::Repartition<uint16_t, PieceTag> halves;
  auto sums = hn::Zero(halves);
  COTAN_UNROLL
  for (int64_t at = 0; at < kRunDepth; at += kPieceBytes) {
    const WidePiece wide = widen_piece(row + at, zero_point);
    const auto even = hn::BitCast(halves, wide.even), odd = hn::BitCast(halves, wide.odd);
    sums += hn::ShiftRight<4>(hn::AverageRound(even * even, odd * odd));
  }
  return hn::BitCast(kPieceQuads, sums);
}

/// Sums the quads of six rows all at once, by transposing as it adds. No half carries into the other.
HWY_INLINE int16_t energy_of(const StripRun& run, PieceShorts zero_point) {
  const auto two_rows = [&](int row) COTAN_INLINE {
    const auto a = energies_of(run[row], zero_point), b = energies_of(run[row + 1], zero_point);
    return fold_blocks(hn::InterleaveLower(kPieceQuads, a, b) + hn::InterleaveUpper(kPieceQuads, a, b),
                       [](auto low, auto high) COTAN_INLINE { return low + high; });
  };
  const hn::Full128<uint32_t> quads;
  const hn::Full128<int16_t> halves;
  const auto first = two_rows(0), second = two_rows(2), third = two_rows(4);
  const auto four = hn::ConcatLowerLower(quads, second, first) + hn::ConcatUpperUpper(quads, second, first);
  const auto most = hn::Max(hn::BitCast(halves, four), hn::BitCast(halves, third + hn::Shuffle1032(third)));
  return hn::GetLane(hn::MaxOfLanes(halves, most)) + kRunDepth / kQuadDepth;  // with all that was rounded off
}

HWY_INLINE int16_t peak_of(const StripRun& run) {
  // Signed by signed, the only pair of products to overflow needs weights of -128, which allow a peak of 127.
  if (std::is_signed_v<LeftByte>) return 128;
  auto most = hn::Zero(kPiece);
  COTAN_UNROLL
  for (const uint8_t* row : run)
    for (int64_t at = 0; at < kRunDepth; at += kPieceBytes) most = hn::Max(most, hn::LoadU(kPiece, row + at));
  const hn::Full128<int16_t> halves;
  const auto block = hn::BitCast(
      hn::Full128<uint16_t>(), fold_blocks(most, [](auto low, auto high) COTAN_INLINE { return hn::Max(low, high); }));
  const auto odd = hn::ShiftRight<8>(block), even = hn::ShiftRight<8>(hn::ShiftLeft<8>(block));
  return hn::GetLane(hn::MaxOfLanes(halves, hn::Max(hn::BitCast(halves, even), hn::BitCast(halves, odd))));
}

/// The last strip is made up with copies of its last row.
void cut_into_runs(ByteRows rows, Measures measures, StripRun* runs, RunBounds* bounds) {
  const PieceShorts zero_point = hn::Set(kPieceShorts, static_cast<int16_t>(rows.zero_point));
  for (int64_t first = 0; first < rows.count; first += kStripRows) {
    const uint8_t* from[kStripRows];
    COTAN_UNROLL
    for (int row = 0; row < kStripRows; ++row)
      from[row] = rows.data + std::min(first + row, rows.count - 1) * rows.stride;
    for (int64_t k = 0; k < rows.depth; k += kRunDepth, ++runs, ++bounds) {
      COTAN_UNROLL
      for (int row = 0; row < kStripRows; ++row)
        for (int64_t at = 0; at < kRunDepth; at += kPieceBytes)
          hn::StoreU(hn::LoadU(kPiece, from[row] + k + at), kPiece, (*runs)[row] + at);
      *bounds = {.energy = measures == Measures::PeakAndEnergy ? energy_of(*runs, zero_point) : RunBounds::kUnmeasured,
                 .peak = measures != Measures::None ? peak_of(*runs) : RunBounds::kUnmeasured};
    }
  }
}

void find_run_offsets(const IntegerBlock& block, RunOffsets& offsets) {
  const hn::ScalableTag<uint16_t> wrapping;
  const Shorts factor = hn::Set(kShorts, static_cast<int16_t>(-block.a.zero_point));
  const LeftBytes ones = hn::Set(kLeftBytes, 1);
  const int64_t depth = block.a.depth;
  for (int64_t column = 0; column < round_up(block.columns, kIntegerPanelColumns); column += kLanes) {
    const auto* b = reinterpret_cast<const int8_t*>(block.b) + offset_of_column(column, block.panel_bytes);
    for (int64_t run = 0, k = 0; k < depth; ++run) {
      Shorts sum = hn::Zero(kShorts);
      for (const int64_t end = std::min(depth, k + kRunDepth); k < end; k += kTurnDepth, b += kTurnBytes)
        sum += multiply_pairs(ones, load(b)) + multiply_pairs(ones, load(b + kPanelLineBytes));
      store(hn::BitCast(kShorts, hn::BitCast(wrapping, sum) * hn::BitCast(wrapping, factor)),
            offsets.halves[run] + 2 * column);
      store(multiply_pairs(sum, factor), offsets.whole[run] + column);
    }
  }
}

/// Has a value computed here, and not where it is used. Zen 3 is quicker when two products precede their sums.
template <class Vector>
HWY_INLINE Vector computed_now(Vector value) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  auto raw = value.raw;
  asm volatile("" : "+v"(raw));
  value.raw = raw;
#endif
  return value;
}

/// sum += sum_pairs(term). With 16 registers, a tile has none to spare for the ones that this multiplies by.
HWY_INLINE void accumulate_pairs(Ints& sum, Shorts term) {
#if HWY_TARGET == HWY_AVX2
  static constexpr __v16hi kOnes = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
  asm volatile("vpmaddwd %1, %0, %0" : "+v"(term.raw) : "m"(kOnes));
  accumulate(sum, hn::BitCast(kInts, term));
#else
  accumulate(sum, sum_pairs(term));
#endif
}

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
        a_(operands.a[first_run_][row % kStripRows]),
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
    const auto signs = [](Ints lanes) COTAN_INLINE {
      uint64_t bits = 0;
      hn::StoreMaskBits(kInts, lanes < hn::Zero(kInts), reinterpret_cast<uint8_t*>(&bits));
      return static_cast<uint32_t>(bits);
    };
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
    const PieceShorts zero_point = hn::Set(kPieceShorts, static_cast<int16_t>(block_.a.zero_point));
    for_each_run(any, [&, a = a_](int64_t run) COTAN_INLINE {
      COTAN_UNROLL
      for (int64_t at = 0; at < Rows * kRunDepth; at += kPieceBytes) {
        const WidePiece piece = widen_piece(a + run * sizeof(StripRun) + at, zero_point);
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
      const uint8_t *a = a_ + run * sizeof(StripRun), *const end = a + depth_of(run);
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
      if (operands_.offsets)
        sums.for_each([offsets = operands_.offsets->whole[run] + first_column](Ints& sum, int, int column)
                          COTAN_INLINE { accumulate(sum, load(offsets + column)); });
    });
  }

  HWY_NOINLINE void add_narrow_runs(const TileRuns& runs) const {
    for_each_tile([&](int tile, int64_t column) COTAN_INLINE {
      for_each_run(runs[tile], [&](int64_t run) COTAN_INLINE { add_narrow_run(column, run); });
    });
  }

  /// A lane may wrap on the way, but it starts from the zero point's offset, and so ends at a sum that fits.
  HWY_INLINE void add_narrow_run(int64_t first_column, int64_t run) const {
    const uint8_t* a = a_ + run * sizeof(StripRun);
    keep_in_register(a);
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
    if (operands_.offsets) {
      const int16_t* offsets = operands_.offsets->halves[run] + 2 * first_column;
      add_quad(0, [&](Shorts& lane, Shorts term, int column)
                      COTAN_INLINE { lane = computed_now(term + load(offsets + 2 * column)); });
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
  const uint8_t* a_;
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

void cut_into_runs(Isa isa, const ByteRows& rows, Measures measures, StripRun* runs, RunBounds* bounds) {
  COTAN_DISPATCH(isa, cut_into_runs)(rows, measures, runs, bounds);
}

void find_run_offsets(Isa isa, const IntegerBlock& block, RunOffsets& offsets) {
  COTAN_DISPATCH(isa, find_run_offsets)(block, offsets);
}

void multiply_by_runs(Isa isa, const IntegerBlock& block, const RunOperands& operands) {
  COTAN_DISPATCH(isa, multiply_by_runs)(block, operands);
}

}  // namespace cotan::cpu
#endif
