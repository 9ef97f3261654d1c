// Gathers and sums rows of bytes.
#include "backends/cpu/kernels/integer_rows.h"

#include <algorithm>

#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/kernels/window_lines.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/integer_rows.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/byte_dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

using PieceTag = hn::CappedTag<uint8_t, kPatchSlack>;
constexpr PieceTag kPiece;
constexpr int64_t kPieceBytes = hn::MaxLanes(kPiece);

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
  if (parts.bytes == 0) return;
  const uint8_t* const data = source.data;
  const int64_t last_whole = source.end - data - round_up(parts.bytes, kPieceBytes);
  const auto copy_in = [&](auto piece, int64_t bytes) COTAN_INLINE {
    const auto flip = hn::Set(piece, source.flip);
    for (; parts.count > 0 && from <= last_whole; --parts.count, parts.to += parts.stride, from += from_stride)
      for (int64_t at = 0; at < bytes; at += hn::MaxLanes(piece))
        hn::StoreU(hn::Xor(hn::LoadU(piece, data + from + at), flip), piece, parts.to + at);
  };
  // A line of a window on an image's few channels is one piece, and needs no inner loop.
  if (parts.bytes <= kPieceBytes / 2)
    copy_in(hn::Half<PieceTag>(), 1);
  else if (parts.bytes <= kPieceBytes)
    copy_in(kPiece, 1);
  else if (parts.bytes % hn::MaxLanes(kBytes) == 0)
    copy_in(kBytes, parts.bytes);
  else
    copy_in(kPiece, parts.bytes);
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

bool multiplies_signed_rows() { return std::is_signed_v<LeftByte>; }

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

bool multiplies_signed_rows(Isa isa) { return COTAN_DISPATCH(isa, multiplies_signed_rows)(); }

void gather_patches(Isa isa, const PatchSource& source, Interval pixels, uint8_t* patches, int64_t stride) {
  COTAN_DISPATCH(isa, gather)(source, pixels, patches, stride);
}

void sum_rows(Isa isa, const ByteRows& rows, int32_t* sums) { COTAN_DISPATCH(isa, sum_rows)(rows, sums); }

}  // namespace cotan::cpu
#endif
