// Packs the rows of a panel, a vector's worth of them at once. A model waits for this before its first result.
//
// Stored bytes are transposed first, as 32-bit words, so that each lane has one row. All the rest only shifts and
// masks, and is the same for every row:
//
//   stored rows  --transpose-->  words  --the format's planes-->  quads, a code to a byte  --a unit's pieces-->  lines
#include <algorithm>
#include <climits>
#include <cstring>

#include "backends/cpu/kernels/code_lanes.h"
#include "backends/cpu/kernels/dispatch.h"
#include "backends/cpu/thread_pool.h"
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/code_packing.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cotan::cpu::HWY_NAMESPACE {
namespace {

constexpr int kChunkQuads = kChunkCodes / 4;

HWY_INLINE Words words_of(uint32_t value) { return hn::Set(kWords, value); }

/// The rows of one stored operand that the lanes have. Those from `count` on repeat the last.
struct Rows {
  Rows(const uint8_t* operand, int64_t row_bytes, std::span<const int64_t> numbers) : count(std::ssize(numbers)) {
    for (int64_t lane = 0; lane < kLanes; ++lane)
      starts[lane] = operand + numbers[std::min(lane, count - 1)] * row_bytes;
  }

  const uint8_t* starts[kLanes];
  int64_t count;
};

/// Fills the 128-bit blocks of a vector from every fourth row.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_blocks(Tag tag, const uint8_t* const* rows, int64_t at) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return hn::BitCast(tag, hn::LoadU(hn::Full128<uint8_t>(), *rows + at));
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, load_blocks(half, rows + hn::MaxLanes(half), at), load_blocks(half, rows, at));
  }
}

/// Reads `bytes` bytes of each row, from `at` on, as words. The last is filled up with zeros.
HWY_INLINE void read_words(const Rows& rows, int64_t at, int bytes, Words* words) {
  for (; bytes >= 16; bytes -= 16, at += 16, words += 4) {
    Words four[4];
    COTAN_UNROLL
    for (int row = 0; row < 4; ++row) four[row] = load_blocks(kWords, rows.starts + row, at);
    const Words even_low = hn::InterleaveLower(kWords, four[0], four[2]);
    const Words odd_low = hn::InterleaveLower(kWords, four[1], four[3]);
    const Words even_high = hn::InterleaveUpper(kWords, four[0], four[2]);
    const Words odd_high = hn::InterleaveUpper(kWords, four[1], four[3]);
    words[0] = hn::InterleaveLower(kWords, even_low, odd_low);
    words[1] = hn::InterleaveUpper(kWords, even_low, odd_low);
    words[2] = hn::InterleaveLower(kWords, even_high, odd_high);
    words[3] = hn::InterleaveUpper(kWords, even_high, odd_high);
  }
  for (; bytes > 0; bytes -= 4, at += 4) {
    uint32_t lanes[kLanes] = {};
    if (bytes >= 4) {
      COTAN_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) std::memcpy(&lanes[lane], rows.starts[lane] + at, 4);
    } else {
      for (int lane = 0; lane < kLanes; ++lane) std::memcpy(&lanes[lane], rows.starts[lane] + at, bytes);
    }
    *words++ = load(lanes);
  }
}

/// Gives a byte each to a quad of consecutive numbers of `bits` bits, which lie in `words` from the lowest bit up.
HWY_INLINE Words spread_quad(const Words* words, int quad, int bits) {
  const int place = 4 * bits * quad;
  Words x = hn::ShiftRightSame(words[place / 32], place % 32) & words_of(~0U >> (32 - 4 * bits));
  x = (x | hn::ShiftLeftSame(x, 16 - 2 * bits)) & words_of(((1U << 2 * bits) - 1) * 0x00010001);
  return (x | hn::ShiftLeftSame(x, 8 - bits)) & words_of(((1U << bits) - 1) * kEachByte);
}

/// Reads one plane of a chunk's codes, from `blocks` blocks. The lowest plane comes first, and the others add to it.
/// Planes of codes fill their bytes, in runs of one byte or of a multiple of 16.
template <int Bits>
void read_plane(const Plane& plane, const BlockLayout& layout, const Rows& rows, int64_t at, int blocks, Words* quads) {
  constexpr int kPerByte = 8 / Bits;
  const int run = plane.run, to = plane.to, bytes = layout.weights / kPerByte, block_bytes = layout.bytes;
  const auto add = [&](Words& quad, Words bits)
                       COTAN_INLINE { quad = to == 0 ? bits : quad | hn::ShiftLeftSame(bits, to); };
  Words words[4];
  for (at += plane.offset; blocks > 0; --blocks, at += block_bytes) {
    for (int byte = 0; run == 1 && byte < bytes; byte += 4) {
      read_words(rows, at + byte, 4, words);
      COTAN_UNROLL
      for (int quad = 0; quad < kPerByte; ++quad) add(*quads++, spread_quad(words, quad, Bits));
    }
    for (int first = 0; run > 1 && first < bytes; first += run, quads += kPerByte * run / 4) {
      for (int byte = 0; byte < run; byte += 16) {
        read_words(rows, at + first + byte, 16, words);
        COTAN_UNROLL
        for (int part = 0; part < kPerByte; ++part) {
          Words* const four = quads + (part * run + byte) / 4;
          COTAN_UNROLL
          for (int word = 0; word < 4; ++word)
            add(four[word], hn::ShiftRightSame(words[word], part * Bits) & words_of(((1U << Bits) - 1) * kEachByte));
        }
      }
    }
  }
}

template <int Bits>
void write_units(const Words* quads, int64_t rows, const Lane<uint8_t>& lane) {
  const Words flipped = words_of(lane.panels.flipped_bit * kEachByte);
  const auto is_row = hn::FirstN(kWords, rows);
  for (uint8_t *unit = lane.unit(0), *end = lane.unit(lane.chunk.units); unit != end; quads += kUnitQuads) {
    Words lines[Bits];
    COTAN_UNROLL
    for (Words& line : lines) line = words_of(0);
    COTAN_UNROLL
    for (const auto [line, line_bit, quad, code_bit, mask] : kUnitPieces<Bits>) {
      const Words bits = hn::ShiftRightSame(quads[quad] ^ flipped, code_bit) & words_of(mask);
      lines[line] = lines[line] | hn::ShiftLeftSame(bits, line_bit);
    }
    COTAN_UNROLL
    for (int line = 0; line < Bits; ++line, unit += kLineBytes)
      store(hn::IfThenElseZero(is_row, lines[line]), reinterpret_cast<uint32_t*>(unit));
  }
}

void write_codes(const Words* quads, int64_t rows, const Lane<uint8_t>& lane) {
  static constexpr decltype(&write_units<2>) kByBits[] = {write_units<2>, write_units<3>, write_units<4>,
                                                          write_units<5>, write_units<6>, write_units<8>};
  kByBits[std::min(lane.panels.bits, 7) - 2](quads, rows, lane);
}

/// Copies `count` factors of each row, which are `stride` bytes apart from `at` on.
template <int Bytes>
void copy_factors(const Rows& rows, int64_t at, int count, int stride, uint8_t* to) {
  const int64_t lanes = rows.count;
  for (int index = 0; index < count; ++index, at += stride, to += kPanelRows * Bytes) {
    COTAN_UNROLL
    for (int lane = 0; lane < kLanes; ++lane)
      if (lane < lanes) std::memcpy(to + lane * Bytes, rows.starts[lane] + at, Bytes);
  }
}

/// Packs a block's small factors, as bytes. Their few planes lie close together, and are read at once.
class GroupFactors {
 public:
  GroupFactors(const Field& field, int groups) : groups_(groups), zero_(field.zero) {
    int first = INT_MAX, end = 0;
    for (const Plane& plane : field.planes) {
      const int numbers = plane.count > 0 ? plane.count : groups;
      first = std::min(first, plane.offset);
      for (int i = 0; i < numbers; ++i) {
        pieces_[count_++] = {plane.first + i, 8 * plane.byte_of(i) + plane.bit_of(i), plane.bits, plane.to};
        end = std::max(end, plane.byte_of(i) + 1);
      }
    }
    start_ = std::min(first, std::max(0, end - kMostBytes));
  }

  /// Adds the numbers, less their zero, to the bytes at `to`, from the bit `shift` up.
  void pack(const Rows& rows, int64_t at, int shift, uint8_t* to) const {
    const hn::Rebind<uint8_t, hn::ScalableTag<uint32_t>> bytes;
    Words words[kMostBytes / 4], numbers[kChunkHalves];
    read_words(rows, at + start_, kMostBytes, words);
    for (const auto [group, bit, bits, to_bit] : std::span(pieces_, count_)) {
      const unsigned place = bit - 8 * start_;
      const Words piece = hn::ShiftRightSame(words[place / 32], place % 32) & words_of((1U << bits) - 1);
      numbers[group] = to_bit == 0 ? piece : numbers[group] | hn::ShiftLeftSame(piece, to_bit);
    }
    const Words is_row = hn::IfThenElseZero(hn::FirstN(kWords, rows.count), words_of(0xFF));
    for (int group = 0; group < groups_; ++group, to += kPanelRows) {
      const Words placed = hn::ShiftLeftSame(numbers[group] - words_of(zero_), shift) & is_row;
      hn::StoreU(hn::LoadU(bytes, to) | hn::DemoteTo(bytes, hn::BitCast(kInts, placed)), bytes, to);
    }
  }

 private:
  static constexpr int kMostBytes = 16;

  /// Some bits of one number. `bit` counts from the start of the block.
  struct Piece {
    int group, bit, bits, to;
  };

  Piece pieces_[2 * kChunkHalves];
  int groups_, zero_, count_ = 0, start_ = 0;
};

/// Packs GGUF's blocks. A chunk is one with block factors, or else one for each unit.
class BlockPacker {
 public:
  explicit BlockPacker(const BlockLayout& layout)
      : layout_(layout),
        scales_(layout.group_scales, layout.groups()),
        minimums_(layout.group_minimums, layout.groups()) {}

  void pack(const Rows& rows, const Lane<uint8_t>& lane) const {
    static constexpr decltype(&read_plane<1>) kByBits[] = {read_plane<1>, read_plane<2>, read_plane<4>, read_plane<8>};
    const int64_t at = lane.chunk.places[0] / layout_.weights * layout_.bytes;
    const bool is_whole = lane.panels.has_block_factors;
    const int blocks = is_whole ? 1 : lane.chunk.units;
    Words quads[kChunkQuads];
    for (const Plane& plane : layout_.codes.planes)
      kByBits[std::countr_zero<unsigned>(plane.bits)](plane, layout_, rows, at, blocks, quads);
    write_codes(quads, rows.count, lane);

    copy_factors<kF16Bytes>(rows, at + layout_.scale_at, blocks, layout_.bytes,
                            is_whole ? lane.block_factor(0) : lane.scale(0));
    if (is_whole) scales_.pack(rows, at, 0, lane.scale(0));
    if (!layout_.has_minimum()) return;
    copy_factors<kF16Bytes>(rows, at + layout_.minimum_at, blocks, layout_.bytes,
                            is_whole ? lane.block_factor(1) : lane.offset(0));
    if (is_whole) minimums_.pack(rows, at, lane.panels.offset_type == FactorType::HighNibble ? 4 : 0, lane.offset(0));
  }

 private:
  const BlockLayout& layout_;
  GroupFactors scales_, minimums_;
};

/// Puts the first code of each byte into its lowest bits.
HWY_INLINE Words reverse_codes(Words x, int bits) {
  const auto swap = [&](int width, uint32_t low) COTAN_INLINE {
    x = (hn::ShiftRightSame(x, width) & words_of(low)) | hn::ShiftLeftSame(x & words_of(low), width);
  };
  if (bits <= 4) swap(4, 0x0F0F0F0F);
  if (bits <= 2) swap(2, 0x33333333);
  return x;
}

template <int Bits>
void read_group_codes(const Rows& rows, const CodePanels::Chunk& chunk, bool highest_first, Words* quads) {
  constexpr int kHalfQuads = kHalfCodes / 4, kHalfWords = kHalfCodes * Bits / 32;
  const int halves = 2 * chunk.units;
  Words words[kChunkHalves * kHalfWords];
  const auto read = [&](int first, int end) COTAN_INLINE {
    read_words(rows, chunk.places[first] * Bits / 8,
               static_cast<int>(chunk.places[end] - chunk.places[first]) * Bits / 8, words + first * kHalfWords);
  };
  if (chunk.places[halves] - chunk.places[0] == halves * kHalfCodes) {
    read(0, halves);
  } else {  // some halves are padded
    for (Words& word : words) word = words_of(0);
    for (int half = 0; half < halves; ++half) read(half, half + 1);
  }
  for (int word = 0; highest_first && word < halves * kHalfWords; ++word)
    words[word] = reverse_codes(words[word], Bits);
  for (int half = 0; half < halves; ++half) {
    COTAN_UNROLL
    for (int quad = 0; quad < kHalfQuads; ++quad) *quads++ = spread_quad(words + half * kHalfWords, quad, Bits);
  }
}

void pack_group_operand(const Rows& rows, FactorType type, const CodePanels::Chunk& chunk, uint8_t* to) {
  static constexpr decltype(&copy_factors<1>) kBySize[] = {copy_factors<1>, copy_factors<2>, copy_factors<4>};
  const int size = size_of(type);
  if (size > 0) kBySize[size / 2](rows, chunk.first_group * size, chunk.groups, size, to);
}

void pack_panel(const CodePanels& panels, const StoredOperands<const uint8_t>& stored, std::span<const int64_t> numbers,
                uint8_t* panel) {
  static constexpr decltype(&read_group_codes<2>) kByBits[] = {read_group_codes<2>, read_group_codes<4>,
                                                               read_group_codes<8>};
  if (numbers.size() < kPanelRows) std::fill_n(panel, panels.panel_bytes, 0);
  for (const CodePanels::Chunk& chunk : panels.chunks) std::fill(panel + chunk.start, panel + chunk.codes_at, 0);
  const auto* const coding = std::get_if<GroupCoding>(&panels.shape.coding);
  std::optional<BlockPacker> blocks;
  if (!coding) blocks.emplace(layout_of(std::get<BlockFormat>(panels.shape.coding)));
  const int64_t groups = coding ? ceil_div(panels.shape.depth, coding->group) : 0;

  for (int first = 0; first < std::ssize(numbers); first += kLanes) {
    const auto some = numbers.subspan(first, std::min<size_t>(kLanes, numbers.size() - first));
    const Rows codes(stored[0], panels.stored_row_bytes, some);
    const Rows scales(stored[1], groups * size_of(panels.scale_type), some);
    const Rows zero_points(stored[2], groups * size_of(panels.offset_type), some);
    // The hardware does not follow so many short rows. The next lanes' usually come after these.
    const auto next = reinterpret_cast<uintptr_t>(codes.starts[kLanes - 1] + panels.stored_row_bytes);
    const int64_t share = ceil_div(kLanes * panels.stored_row_bytes, std::ssize(panels.chunks));
    int64_t fetched = 0;
    for (const CodePanels::Chunk& chunk : panels.chunks) {
      for (const int64_t end = fetched + share; fetched < end; fetched += kCacheLineBytes)
        __builtin_prefetch(reinterpret_cast<const void*>(next + fetched), 0, 2);
      const Lane<uint8_t> lane{panels, chunk, panel, first};
      if (blocks) {
        blocks->pack(codes, lane);
        continue;
      }
      Words quads[kChunkQuads];
      kByBits[coding->bits / 4](codes, chunk, coding->highest_first, quads);
      write_codes(quads, codes.count, lane);
      pack_group_operand(scales, panels.scale_type, chunk, lane.scale(0));
      pack_group_operand(zero_points, panels.offset_type, chunk, lane.offset(0));
    }
  }
}

}  // namespace
}  // namespace cotan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cotan::cpu {

void CodePanels::pack_panel(const StoredOperands<const uint8_t>& stored, std::span<const int64_t> rows,
                            uint8_t* panel) const {
  COTAN_DISPATCH(active_isa(), pack_panel)(*this, stored, rows, panel);
}

}  // namespace cotan::cpu
#endif
