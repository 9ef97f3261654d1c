// Slides a 3 x 3 depthwise window along a line, a whole vector of bytes at a time. Included once per target.
//
// Each column of the input is stacked once, in registers, and added to the three results that it is under. Without a
// dot product a lane holds only two numbers, so the bottom line is paired along itself, and a window takes five terms:
//
//   a0  a1  a2        (a0 b0)  (a1 b1)  (a2 b2)
//   b0  b1  b2
//   c0  c1  c2        (c0 any)          (c2 c1)
#if defined(COTAN_INTEGER_DEPTHWISE_3X3_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_INTEGER_DEPTHWISE_3X3_INL_H
#undef COTAN_INTEGER_DEPTHWISE_3X3_INL_H
#else
#define COTAN_INTEGER_DEPTHWISE_3X3_INL_H
#endif

#include <algorithm>

#include "backends/cpu/kernels/byte_lanes-inl.h"
#include "backends/cpu/kernels/integer_finish.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {

/// Up to four input lines. Padding is one pixel, with a stride of zero.
struct StackSources {
  const uint8_t* pixels[4];
  int64_t strides[4];
};

/// Weights and sums have rows of kSlabColumns.
struct SlidingLine {
  StackSources sources;  // from their first pixels on
  int64_t first, width;  // the pixel at which the first window starts, and how many there are
  int64_t stride, results;
  uint8_t padding;  // already flipped
  const int32_t *weights, *offsets;
  int32_t* sums;
};

template <bool kDot>
HWY_INLINE void add_term(Ints& sum, Ints stack, Ints weights) {
  if constexpr (kDot)
    add_quads<true>(sum, hn::BitCast(kLeftBytes, stack), hn::BitCast(kSignedBytes, weights));
  else
    add_pairs<false>(sum, hn::BitCast(kShorts, stack), hn::BitCast(kShorts, weights));
}

/// Reads the channels of `Vectors` vectors of sums, in the order that `stack_bytes` undoes.
template <int Vectors>
HWY_INLINE Bytes load_for_stacking(const uint8_t* from) {
#if HWY_TARGET == HWY_AVX3
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  return Bytes{_mm512_permutexvar_epi32(order, load_bytes(kBytes, from, Vectors * kLanes).raw)};
#elif HWY_TARGET == HWY_AVX2
  const hn::CappedTag<uint8_t, Vectors * kLanes> tag;
  const __m256i order = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
  if constexpr (Vectors == 4)
    return Bytes{_mm256_permutevar8x32_epi32(hn::LoadU(tag, from).raw, order)};
  else
    return Bytes{_mm256_permutevar8x32_epi32(_mm256_castsi128_si256(hn::LoadU(tag, from).raw), order)};
#else
  return load_bytes(kBytes, from, Vectors * kLanes);
#endif
}

template <bool kFlips, int Vectors>
struct LineReader {
  const uint8_t* pixel;
  int64_t stride;

  HWY_INLINE Bytes next() {
    const Bytes bytes = load_for_stacking<Vectors>(pixel);
    pixel += stride;
    return kFlips ? bytes ^ hn::Set(kBytes, 128) : bytes;
  }
};

/// Interleaves the lower or the upper halves of each 128 bits.
template <class Tag>
HWY_INLINE hn::Vec<Tag> interleave(Tag tag, bool upper, hn::Vec<Tag> a, hn::Vec<Tag> b) {
  return upper ? hn::InterleaveUpper(tag, a, b) : hn::InterleaveLower(tag, a, b);
}

/// One of four vectors of channels, as lanes of three bytes and a spare one, or else of a and b in 16 bits each.
template <bool kDot>
HWY_INLINE Ints stack_bytes(int vector, Bytes a, Bytes b, Bytes c) {
  const Bytes pairs = interleave(kBytes, vector / 2, a, b);
  if constexpr (!kDot) return hn::BitCast(kInts, interleave(kBytes, vector % 2, pairs, hn::Zero(kBytes)));
  const Shorts thirds = hn::BitCast(kShorts, interleave(kBytes, vector / 2, c, c));
  return hn::BitCast(kInts, interleave(kShorts, vector % 2, hn::BitCast(kShorts, pairs), thirds));
}

/// The rows of the weights. With a dot product, the bottom line is part of the first three.
enum Term : uint8_t { Left, Middle, Right, BottomLeft, BottomMiddle, BottomRight };

/// Without a dot product, this comes before any sliding.
HWY_INLINE void pair_bottom_weights(int32_t* weights, int64_t channels) {
  int32_t *const middle = weights + BottomMiddle * kSlabColumns, *const right = weights + BottomRight * kSlabColumns;
  for (int64_t channel = 0; channel < channels; channel += kLanes)
    store(load(right + channel) | hn::ShiftLeft<16>(load(middle + channel)), right + channel);
}

template <bool kDot, bool kFlips, int Vectors>
HWY_NOINLINE void slide_vectors(const SlidingLine& line, int64_t channel) {
  const int32_t *const weights = line.weights + channel, *const offsets = line.offsets + channel;
  const uint64_t width = line.width;
  int64_t x = line.first;
  const auto reader = [&](int level) COTAN_INLINE {
    const int64_t stride = line.sources.strides[level];
    return LineReader<kFlips, Vectors>{line.sources.pixels[level] + std::max<int64_t>(x, 0) * stride + channel, stride};
  };
  auto tops = reader(0), middles = reader(1), bottoms = reader(2);
  const Bytes padding = hn::Set(kBytes, line.padding);
  Bytes top, middle, bottom = padding, last_bottom;
  const auto read_column = [&]() COTAN_INLINE {
    last_bottom = bottom;
    if (static_cast<uint64_t>(x++) < width) [[likely]]
      top = tops.next(), middle = middles.next(), bottom = bottoms.next();
    else
      top = padding, middle = padding, bottom = padding;
  };
  // Gives `sum` with the column that was read last added as one side of the window.
  const auto with_column = [&](Ints sum, Term side, int vector) COTAN_INLINE {
    const auto factor = [&](Term term) COTAN_INLINE { return load(weights + term * kSlabColumns + vector * kLanes); };
    add_term<kDot>(sum, stack_bytes<kDot>(vector, top, middle, bottom), factor(side));
    if (!kDot && side != Middle)
      add_term<kDot>(sum, stack_bytes<kDot>(vector, bottom, last_bottom, last_bottom),
                     factor(side == Left ? BottomLeft : BottomRight));
    return sum;
  };
  const auto for_vectors = [](const auto& body) COTAN_INLINE {
    COTAN_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) body(vector);
  };
  Ints with_left[Vectors], with_middle[Vectors];
  const auto start = [&](int vector) COTAN_INLINE {
    with_left[vector] = with_column(load(offsets + vector * kLanes), Left, vector);
  };
  const auto extend = [&](int vector)
                          COTAN_INLINE { with_middle[vector] = with_column(with_left[vector], Middle, vector); };
  int32_t *to = line.sums + channel, *const end = to + line.results * kSlabColumns;
  const auto complete = [&](int vector) COTAN_INLINE {
    store(with_column(with_middle[vector], Right, vector), to + vector * kLanes);
  };

  read_column();
  for_vectors(start);
  if (line.stride == 2) {
    for (; to != end; to += kSlabColumns) {
      read_column();
      for_vectors(extend);
      read_column();
      for_vectors([&](int vector) COTAN_INLINE { complete(vector), start(vector); });
    }
    return;
  }
  read_column();
  for_vectors([&](int vector) COTAN_INLINE { extend(vector), start(vector); });
  for (; to != end; to += kSlabColumns) {
    read_column();
    for_vectors([&](int vector) COTAN_INLINE { complete(vector), extend(vector), start(vector); });
  }
}

/// `channels` are whole vectors of sums.
template <bool kDot, bool kFlips>
HWY_INLINE void slide_window(const SlidingLine& line, int64_t channels) {
  int64_t channel = 0;
  for (; channel + 4 * kLanes <= channels; channel += 4 * kLanes) slide_vectors<kDot, kFlips, 4>(line, channel);
  if (channels & 2 * kLanes) slide_vectors<kDot, kFlips, 2>(line, channel);
  if (channels & kLanes) slide_vectors<kDot, kFlips, 1>(line, channels - kLanes);
}

}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
