// Reads a run of A in pieces: vectors that are no longer than the run. Included once per target.
#if defined(COTAN_BYTE_RUNS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_BYTE_RUNS_INL_H
#undef COTAN_BYTE_RUNS_INL_H
#else
#define COTAN_BYTE_RUNS_INL_H
#endif

#include "backends/cpu/kernels/byte_dot-inl.h"
#include "backends/cpu/kernels/integer_panels.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {

using PieceTag = hn::CappedTag<uint8_t, kRunDepth>;
using PieceShorts = hn::Vec<hn::Repartition<int16_t, PieceTag>>;
inline constexpr PieceTag kPiece;
inline constexpr hn::Repartition<int16_t, PieceTag> kPieceShorts;
inline constexpr int64_t kPieceBytes = hn::MaxLanes(kPiece);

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

}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
