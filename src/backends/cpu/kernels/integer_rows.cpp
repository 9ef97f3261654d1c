// Gathers, measures and sums rows of bytes.
#include "backends/cpu/kernels/integer_rows.h"

#include <algorithm>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/kernels/microkernel.h"
#include "backends/cpu/kernels/window_lines.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/integer_rows.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/byte_runs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

static_assert(kPieceBytes <= kPatchSlack);

/// The same `bytes` of `count` consecutive patches.
struct PatchParts {
  uint8_t* to;
  int64_t count, stride, bytes;
};

HWY_INLINE void fill_parts(PatchParts parts, uint8_t padding) {
  for (; parts.count > 0; --parts.count, parts.to += parts.stride)
    for (int64_t at = 0; at < parts.bytes; at += kPieceBytes)
      hn::StoreU(hn::Set(kPiece, padding), kPiece, parts.to + at);
}

HWY_INLINE void copy_parts(PatchParts parts, const PatchSource& source, int64_t from, int64_t from_stride) {
  const uint8_t* const data = source.data;
  const int64_t last_whole = source.end - data - round_up(parts.bytes, kPieceBytes);
  const auto flip = hn::Set(kPiece, source.flip);
  for (; parts.count > 0 && from <= last_whole; --parts.count, parts.to += parts.stride, from += from_stride)
    for (int64_t at = 0; at < parts.bytes; at += kPieceBytes)
      hn::StoreU(hn::Xor(hn::LoadU(kPiece, data + from + at), flip), kPiece, parts.to + at);
  for (; parts.count > 0; --parts.count, parts.to += parts.stride, from += from_stride)
    for (int64_t at = 0; at < parts.bytes; ++at) parts.to[at] = data[from + at] ^ source.flip;
}

/// Writes, tap by tap, what some results read from the input line that starts at pixel `line`.
void gather_taps(const PatchSource& source, int64_t line, Interval results, uint8_t* to, int64_t stride) {
  const WindowAxis& axis = source.window[2];
  const int64_t count = results.end - results.begin, bytes = source.channels;
  for (int64_t tap = 0; count > 0 && tap < axis.kernel; ++tap, to += bytes) {
    const int64_t first = results.begin * axis.stride + tap * axis.dilation - axis.pad_before;
    const Interval inside = steps_inside(first, axis.stride, count, axis.input);
    fill_parts({to, inside.begin, stride, bytes}, source.padding);
    copy_parts({to + inside.begin * stride, inside.end - inside.begin, stride, bytes}, source,
               (line + first + inside.begin * axis.stride) * source.pixel_stride, axis.stride * source.pixel_stride);
    fill_parts({to + inside.end * stride, count - inside.end, stride, bytes}, source.padding);
  }
}

/// Each patch is written from its start to its end, so that what one copy writes in excess, the next overwrites.
void gather(const PatchSource& source, Interval pixels, uint8_t* patches, int64_t stride) {
  const Window& window = source.window;
  const WindowAxis& axis = window[2];
  const int64_t bytes = axis.kernel * source.channels;
  // The results whose taps along the line are one run of memory. That makes an image of three channels quick.
  const bool taps_touch = axis.dilation == 1 && source.pixel_stride == source.channels && axis.kernel <= axis.input;
  const Interval joined =
      taps_touch ? steps_inside(-axis.pad_before, axis.stride, axis.output, axis.input - axis.kernel + 1) : Interval{};
  for_each_line(window, pixels, axis.output, [&](const ResultLine& line) HWY_ATTR {
    const auto [first, last] = line.width;
    const int64_t begin = std::clamp(joined.begin, first, last), end = std::clamp(joined.end, begin, last);
    uint8_t* to = patches + (line.first_pixel - pixels.begin) * stride;
    for (int64_t depth = 0; depth < window[0].kernel; ++depth) {
      for (int64_t height = 0; height < window[1].kernel; ++height, to += bytes) {
        const int64_t from = line.source(window, depth, height);
        if (from < 0) {
          fill_parts({to, last - first, stride, bytes}, source.padding);
          continue;
        }
        gather_taps(source, from, {first, begin}, to, stride);
        copy_parts({to + (begin - first) * stride, end - begin, stride, bytes}, source,
                   (from + begin * axis.stride - axis.pad_before) * source.channels, axis.stride * source.channels);
        gather_taps(source, from, {end, last}, to + (end - first) * stride, stride);
      }
    }
  });
}

constexpr hn::Repartition<uint16_t, PieceTag> kPieceHalves;
constexpr hn::Repartition<uint32_t, PieceTag> kPieceQuads;
using PieceQuads = hn::Vec<hn::Repartition<uint32_t, PieceTag>>;

/// Combines the 128-bit blocks of a piece.
template <class Vector, class Combine>
HWY_INLINE auto fold_blocks(Vector value, const Combine& combine) {
  if constexpr (sizeof(Vector) > 16)
    return combine(hn::LowerHalf(value), hn::UpperHalf(hn::Half<hn::DFromV<Vector>>(), value));
  else
    return value;
}

/// For each half of each quad, the sum of two squares in units of energy, rounded down.
HWY_INLINE PieceQuads energies_of(const uint8_t* run, PieceShorts zero_point) {
  static_assert(RunBounds::kEnergyUnit == 2 << 4);
  auto sums = hn::Zero(kPieceHalves);
  COTAN_UNROLL
  for (int64_t at = 0; at < kRunDepth; at += kPieceBytes) {
    const WidePiece wide = widen_piece(run + at, zero_point);
    const auto even = hn::BitCast(kPieceHalves, wide.even), odd = hn::BitCast(kPieceHalves, wide.odd);
    sums += hn::ShiftRight<4>(hn::AverageRound(even * even, odd * odd));
  }
  return hn::BitCast(kPieceQuads, sums);
}

/// Sums the quads of six rows all at once, by transposing as it adds. No half carries into the other.
HWY_INLINE int16_t energy_of(const uint8_t* const (&rows)[kStripRows], int64_t at, PieceShorts zero_point) {
  const auto two_rows = [&](int row) COTAN_INLINE {
    const PieceQuads a = energies_of(rows[row] + at, zero_point), b = energies_of(rows[row + 1] + at, zero_point);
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

HWY_INLINE int16_t peak_of(const uint8_t* const (&rows)[kStripRows], int64_t at) {
  // Signed by signed, the only pair of products to overflow needs weights of -128, which allow a peak of 127.
  if (std::is_signed_v<LeftByte>) return 128;
  auto most = hn::Zero(kPiece);
  COTAN_UNROLL
  for (const uint8_t* row : rows)
    for (int64_t piece = 0; piece < kRunDepth; piece += kPieceBytes)
      most = hn::Max(most, hn::LoadU(kPiece, row + at + piece));
  const hn::Full128<int16_t> halves;
  const auto block = hn::BitCast(
      hn::Full128<uint16_t>(), fold_blocks(most, [](auto low, auto high) COTAN_INLINE { return hn::Max(low, high); }));
  const auto odd = hn::ShiftRight<8>(block), even = hn::ShiftRight<8>(hn::ShiftLeft<8>(block));
  return hn::GetLane(hn::MaxOfLanes(halves, hn::Max(hn::BitCast(halves, even), hn::BitCast(halves, odd))));
}

void measure(const ByteRows& strip, bool measures_energy, RunBounds* bounds) {
  const uint8_t* rows[kStripRows];
  COTAN_UNROLL
  for (int64_t row = 0; row < kStripRows; ++row) rows[row] = strip.data + std::min(row, strip.count - 1) * strip.stride;
  const PieceShorts zero_point = hn::Set(kPieceShorts, static_cast<int16_t>(strip.zero_point));
  for (int64_t at = 0; at < strip.depth; at += kRunDepth)
    *bounds++ = {.energy = measures_energy ? energy_of(rows, at, zero_point) : RunBounds::kUnmeasured,
                 .peak = peak_of(rows, at)};
}

void sum_rows(const ByteRows& rows, int32_t* sums) {
  for (int64_t row = 0; row < rows.count; ++row) {
    const auto* bytes = reinterpret_cast<const LeftByte*>(rows.data + row * rows.stride);
    Ints lanes = hn::Zero(kInts);
    int64_t at = 0;
    for (; at + 4 * kLanes <= rows.depth; at += 4 * kLanes)
      add_quads<false>(lanes, load(bytes + at), hn::Set(kSignedBytes, 1));
    int64_t sum = hn::GetLane(hn::SumOfLanes(kWords, hn::BitCast(kWords, lanes)));
    for (; at < rows.depth; ++at) sum += bytes[at];
    sums[row] = static_cast<int32_t>(sum - rows.depth * rows.zero_point);
  }
}

const RowKernels& row_kernel_table() {
  static constexpr RowKernels kTable{
      .takes_signed = std::is_signed_v<LeftByte>, .gather = gather, .measure = measure, .sum = sum_rows};
  return kTable;
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

const RowKernels& row_kernels(Isa isa) { return COTAN_DISPATCH(isa, row_kernel_table)(); }

}  // namespace cotan::cpu
#endif
