// Makes the operands of `multiply_by_runs` ready: cuts A into runs and measures them, and sums the lanes of B.
#include "backends/cpu/kernels/integer_runs.h"

#include <algorithm>

#include "backends/cpu/kernels/dispatch.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/integer_run_bounds.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/integer_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::Repartition<uint32_t, PieceTag> kPieceQuads;

/// Combines the 128-bit blocks of a piece.
template <class Vector, class Combine>
HWY_INLINE auto fold_blocks(Vector value, const Combine& combine) {
  if constexpr (sizeof(Vector) > 16)
    return combine(hn::LowerHalf(value), hn::UpperHalf(hn::Half<hn::DFromV<Vector>>(), value));
  else
    return value;
}

/// For each half of each quad, the sum of two squares in units of energy, rounded down.
HWY_INLINE auto energies_of(const uint8_t* row, PieceShorts offset) {
  static_assert(RunBounds::kEnergyUnit == 2 << 4);
  const hn::Repartition<uint16_t, PieceTag> halves;
  auto sums = hn::Zero(halves);
  COTAN_UNROLL
  for (int64_t at = 0; at < kRunDepth; at += kPieceBytes) {
    const WidePiece wide = widen_piece(row + at, offset);
    const auto even = hn::BitCast(halves, wide.even), odd = hn::BitCast(halves, wide.odd);
    sums += hn::ShiftRight<4>(hn::AverageRound(even * even, odd * odd));
  }
  return hn::BitCast(kPieceQuads, sums);
}

using RowRuns = const uint8_t* [kStripRows];

/// Sums the quads of six rows all at once, by transposing as it adds. No half carries into the other.
HWY_INLINE int16_t energy_of(const RowRuns& rows, PieceShorts offset) {
  const auto two_rows = [&](int row) COTAN_INLINE {
    const auto a = energies_of(rows[row], offset), b = energies_of(rows[row + 1], offset);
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

/// The greatest byte of a run, each being flipped first.
HWY_INLINE int16_t greatest_of(const RowRuns& rows, uint8_t flip) {
  auto most = hn::Zero(kPiece);
  COTAN_UNROLL
  for (const uint8_t* row : rows)
    for (int64_t at = 0; at < kRunDepth; at += kPieceBytes)
      most = hn::Max(most, hn::Xor(hn::LoadU(kPiece, row + at), hn::Set(kPiece, flip)));
  const hn::Full128<int16_t> halves;
  const auto block = hn::BitCast(
      hn::Full128<uint16_t>(), fold_blocks(most, [](auto low, auto high) COTAN_INLINE { return hn::Max(low, high); }));
  const auto odd = hn::ShiftRight<8>(block), even = hn::ShiftRight<8>(hn::ShiftLeft<8>(block));
  return hn::GetLane(hn::MaxOfLanes(halves, hn::Max(hn::BitCast(halves, even), hn::BitCast(halves, odd))));
}

HWY_INLINE RunBounds cut_run(const RowRuns& rows, int32_t zero_point, Measures measures, StripRun& run) {
  RunBounds bounds{RunBounds::kUnmeasured, RunBounds::kUnmeasured};
  int least = 0;
  if (measures != Measures::None && std::is_signed_v<LeftByte>) {
    bounds.peak = 128;  // signed by signed, only weights of -128 can overflow a pair, and they allow 127
  } else if (measures != Measures::None) {
    if (zero_point != 0) least = 255 - greatest_of(rows, 255);
    bounds.peak = greatest_of(rows, 0) - least;
  }
  if (measures == Measures::PeakAndEnergy) bounds.energy = energy_of(rows, hn::Set(kPieceShorts, -zero_point));
  run.offset[0] = run.offset[1] = least - zero_point;
  COTAN_UNROLL
  for (int row = 0; row < kStripRows; ++row)
    for (int64_t at = 0; at < kRunDepth; at += kPieceBytes)
      hn::StoreU(hn::LoadU(kPiece, rows[row] + at) - hn::Set(kPiece, least), kPiece, run.rows[row] + at);
  return bounds;
}

/// The last strip is made up with copies of its last row.
void cut_into_runs(ByteRows rows, Measures measures, StripRun* runs, RunBounds* bounds) {
  for (int64_t first = 0; first < rows.count; first += kStripRows) {
    for (int64_t k = 0; k < rows.depth; k += kRunDepth) {
      RowRuns from;
      COTAN_UNROLL
      for (int row = 0; row < kStripRows; ++row)
        from[row] = rows.data + std::min(first + row, rows.count - 1) * rows.stride + k;
      *bounds++ = cut_run(from, rows.zero_point, measures, *runs++);
    }
  }
}

void sum_lanes(const IntegerBlock& block, LaneSums& sums) {
  const LeftBytes ones = hn::Set(kLeftBytes, 1);
  const int64_t depth = block.a.depth;
  for (int64_t column = 0; column < round_up(block.columns, kIntegerPanelColumns); column += kLanes) {
    const auto* b = reinterpret_cast<const int8_t*>(block.b) + offset_of_column(column, block.panel_bytes);
    for (int64_t run = 0, k = 0; k < depth; ++run) {
      Shorts sum = hn::Zero(kShorts);
      for (const int64_t end = std::min(depth, k + kRunDepth); k < end; k += kTurnDepth, b += kTurnBytes)
        sum += multiply_pairs(ones, load(b)) + multiply_pairs(ones, load(b + kPanelLineBytes));
      store(sum, sums.runs[run] + 2 * column);
    }
  }
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

void cut_into_runs(Isa isa, const ByteRows& rows, Measures measures, StripRun* runs, RunBounds* bounds) {
  COTAN_DISPATCH(isa, cut_into_runs)(rows, measures, runs, bounds);
}

void sum_lanes(Isa isa, const IntegerBlock& block, LaneSums& sums) { COTAN_DISPATCH(isa, sum_lanes)(block, sums); }

}  // namespace cotan::cpu
#endif
