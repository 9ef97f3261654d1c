// The two choices that an integer kernel for block-quantized weights is made of: what the codes stand for, and the
// instructions that multiply. Included once per target.
#if defined(COTAN_CODE_ARITHMETIC_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COTAN_CODE_ARITHMETIC_INL_H
#undef COTAN_CODE_ARITHMETIC_INL_H
#else
#define COTAN_CODE_ARITHMETIC_INL_H
#endif

#include <cmath>

#include "backends/cpu/kernels/code_panels-inl.h"
#include "backends/cpu/kernels/rounded_kernels.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {

// What the codes stand for, as integers

/// Codes that stand for themselves.
template <int Bits>
struct PlainCodes {
  static constexpr int kBits = Bits, kLargest = (1 << Bits) - 1;

  explicit PlainCodes(const IntegerLevels&) {}
  static IntegerLevels integers(Codebook) { return {.largest = kLargest}; }
  HWY_INLINE Words bytes(Words quad) const { return quad; }
  HWY_INLINE QuadPairs pairs(Words quad) const { return widen_quad(quad); }
};

/// A codebook of signed bytes, which are made unsigned.
struct ByteCodebook {
  static constexpr int kBits = 4, kLargest = 255;

  explicit ByteCodebook(const IntegerLevels& integers) : table(integers.low_bytes) {}
  static IntegerLevels integers(Codebook codebook) {
    IntegerLevels integers{.zero = 128, .largest = kLargest};
    for (int code = 0; code < 16; ++code)
      integers.low_bytes[code] = static_cast<uint8_t>(levels_of(codebook)[code] + 128);
    return integers;
  }
  HWY_INLINE Words bytes(Words quad) const { return table[quad]; }
  HWY_INLINE QuadPairs pairs(Words quad) const { return widen_quad(table[quad]); }

  ByteTable table;
};

/// A codebook of floats from -1 to 1, which are rounded to 15 bits. That leaves x about as many.
struct FloatCodebook {
  static constexpr int kBits = 4, kLargest = 85 * 192;  // FP4's levels are multiples of 1/192, and so stay exact

  explicit FloatCodebook(const IntegerLevels& integers) : low(integers.low_bytes), high(integers.high_bytes) {}
  static IntegerLevels integers(Codebook codebook) {
    IntegerLevels integers{.step = 1.F / kLargest, .largest = kLargest};
    for (int code = 0; code < 16; ++code) {
      const int64_t integer = std::lround(levels_of(codebook)[code] * kLargest);
      integers.low_bytes[code] = static_cast<uint8_t>(integer);
      integers.high_bytes[code] = static_cast<uint8_t>(integer >> 8);
    }
    return integers;
  }
  HWY_INLINE QuadPairs pairs(Words quad) const { return join_bytes(low[quad], high[quad]); }

  ByteTable low, high;
};

// The instructions that multiply. Each takes a quad of weights in every lane, and the same quad of x in all. `begin`
// takes a group's first quads, with the group's `RoundedUnit::starts`.

/// Pairs of bytes, summed in 16 bits for a whole group: two instructions a quad. Codes of 4 bits cannot overflow that.
/// Wider ones wrap, but the sum starts at minus the middle code times x, and so ends in range: it has 16 products of up
/// to 16 * 127 for 5 bits, and 8 of up to 32 * 127 for 6 bits, whose groups are halves.
template <bool IsCentered>
struct BytePairs {
  using Code = int8_t;
  using Unit = RoundedUnit<Code>;
  using Sum = Shorts;

  static HWY_INLINE Sum begin(Ints start, Words w, Words x) {
    return IsCentered ? hn::BitCast(kShorts, start) + multiply(w, x) : multiply(w, x);
  }
  static HWY_INLINE void add(Sum& sum, Words w, Words x) { accumulate(sum, multiply(w, x)); }
  static HWY_INLINE Ints total(Sum sum) { return sum_pairs(sum); }
  static HWY_INLINE Shorts multiply(Words w, Words x) {
    return multiply_pairs(hn::BitCast(kLeftBytes, w), hn::BitCast(kSignedBytes, x));
  }
};

/// The dot product of four bytes: one instruction a quad.
struct ByteQuads {
  using Code = int8_t;
  using Unit = RoundedUnit<Code>;
  using Sum = Ints;

  static HWY_INLINE Sum begin(Ints, Words w, Words x) {
    Sum sum = hn::Zero(kInts);
    add(sum, w, x);
    return sum;
  }
  static HWY_INLINE void add(Sum& sum, Words w, Words x) {
    add_quads<true>(sum, hn::BitCast(kLeftBytes, w), hn::BitCast(kSignedBytes, x));
  }
  static HWY_INLINE Ints total(Sum sum) { return sum; }
};

HWY_INLINE Shorts as_shorts(Words words) { return hn::BitCast(kShorts, words); }

struct ScaledQuads {
  Words codes, pair_scales;
};

/// For codes of 8 bits without a dot product: three instructions a quad. A pair of x's codes adds up to 127 at most, so
/// its products cannot saturate. The instruction that widens them multiplies anyway, and so applies the pair's own
/// scale, which on typical values more than makes up for the smaller codes.
struct ScaledPairs {
  using Code = int8_t;
  using Unit = PairScaledUnit;
  using Sum = Ints;

  static HWY_INLINE Sum begin(Ints, Words w, const ScaledQuads& x) {
    return multiply_pairs(BytePairs<false>::multiply(w, x.codes), as_shorts(x.pair_scales));
  }
  static HWY_INLINE void add(Sum& sum, Words w, const ScaledQuads& x) { accumulate(sum, begin(sum, w, x)); }
  static HWY_INLINE Ints total(Sum sum) { return sum; }
};

/// Pairs of 16-bit numbers: four instructions a quad, or two with the dot product.
template <bool HasDot>
struct ShortPairs {
  using Code = int16_t;
  using Unit = RoundedUnit<Code>;
  using Sum = Ints;

  static HWY_INLINE Sum begin(Ints, const QuadPairs& w, const QuadPairs& x) {
    Sum sum = multiply_pairs(as_shorts(w.even), as_shorts(x.even));
    add_pairs<HasDot>(sum, as_shorts(w.odd), as_shorts(x.odd));
    return sum;
  }
  static HWY_INLINE void add(Sum& sum, const QuadPairs& w, const QuadPairs& x) {
    add_pairs<HasDot>(sum, as_shorts(w.even), as_shorts(x.even));
    add_pairs<HasDot>(sum, as_shorts(w.odd), as_shorts(x.odd));
  }
  static HWY_INLINE Ints total(Sum sum) { return sum; }
};

/// The same sums by Winograd's inner product: w0 x0 + w1 x1 = (w0 + x1) (w1 + x0) - w0 w1 - x0 x1, where the last two
/// terms are known beforehand and start the sum. Only one of its four instructions multiplies, and Zen has twice as
/// many ports that add, so a tile is some 5% quicker there. Wrapping on the way does no harm.
struct CrossedPairs {
  using Code = int16_t;
  using Unit = RoundedUnit<Code>;
  using Sum = Ints;

  static HWY_INLINE Sum begin(Ints start, const QuadPairs& w, const QuadPairs& x) {
    add(start, w, x);
    return start;
  }
  static HWY_INLINE void add(Sum& sum, const QuadPairs& w, const QuadPairs& x) {
    add_pairs<false>(sum, as_shorts(w.even) + as_shorts(x.odd), as_shorts(w.odd) + as_shorts(x.even));
  }
  static HWY_INLINE Ints total(Sum sum) { return sum; }
};

/// A quad in each lane, as bytes or as 16-bit numbers.
template <class Code>
using Quads = std::conditional_t<sizeof(Code) == 1, Words, QuadPairs>;

/// Arm's bytes are signed, so there the top bit of whole ones is flipped.
template <class Levels, class Code>
constexpr bool kFlips = std::is_signed_v<LeftByte> && sizeof(Code) == 1 && Levels::kLargest == 255;

template <class Code, int Quad, class Levels>
HWY_INLINE Quads<Code> quad_of_weights(const Levels& levels, const uint8_t* unit) {
  const Words codes = load_quad<Levels::kBits, Quad>(unit);
  if constexpr (sizeof(Code) == 2) {
    return levels.pairs(codes);
  } else {
    return kFlips<Levels, Code> ? levels.bytes(codes) ^ hn::Set(kWords, 0x80808080) : levels.bytes(codes);
  }
}

HWY_INLINE Words quad_of(const RoundedUnit<int8_t>& x, int quad) { return splat_quad(kWords, x.codes + 4 * quad); }
HWY_INLINE ScaledQuads quad_of(const PairScaledUnit& x, int quad) {
  return {splat_quad(kWords, x.codes + 4 * quad), splat_quad(kWords, x.pair_scales + 4 * quad)};
}
HWY_INLINE QuadPairs quad_of(const RoundedUnit<int16_t>& x, int quad) {
  return {splat_quad(kWords, x.codes + 4 * quad), splat_quad(kWords, x.codes + 4 * quad + 2)};
}

}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
