// The one packed form of a block-quantized matrix W [N, K], which all its products and gathers read.
//
// A panel holds 16 rows of W, side by side, so that a vector's lanes are different results and no sum is horizontal.
// Along K it is cut into chunks of up to eight units, and a unit has 32 codes of each row:
//
//   panel   | chunk                                                       | chunk | ...
//   chunk   | block scale, block minimum | scales | offsets | unit | unit ...
//   unit    | line | line | ...       as many cache lines as a code has bits
//   line    | row 0 | row 1 | ...     four bytes of each row: a quad of consecutive codes, as a dot product takes them
//
// Narrow codes share bytes. A line holds as many whole quads as fit, which take only a shift and a mask to read. The
// other quads fill the bits that this leaves. With 5 bits, these are the quads that each bit of a byte belongs to:
//
//            line 0            line 1            line 2            line 3            line 4
//   bit      7 6 5 4 3 2 1 0
//   quad     5 5 5 0 0 0 0 0   6 5 5 1 1 1 1 1   6 6 6 2 2 2 2 2   7 7 6 3 3 3 3 3   7 7 7 4 4 4 4 4
//
// Scales and offsets keep the types that they are stored in, so nothing is lost and little is added. A group is padded
// to whole halves of a unit. The form is the same on every instruction set.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "ops/block_formats.h"

namespace cotan::cpu {

inline constexpr int kPanelRows = 16, kLineBytes = 4 * kPanelRows;
inline constexpr int kHalfCodes = 16, kUnitCodes = 2 * kHalfCodes, kUnitQuads = kUnitCodes / 4;
inline constexpr int kChunkUnits = 8, kChunkHalves = 2 * kChunkUnits, kChunkCodes = kChunkUnits * kUnitCodes;

inline constexpr uint32_t kEachByte = 0x01010101;

/// Some bits of each code of a quad, and their place in a unit.
struct UnitPiece {
  int line, line_bit;  ///< The bit is the lowest in each of the line's bytes.
  int quad, code_bit;
  uint32_t mask;  ///< Has as many low bits set in each byte.
};

/// Lists the pieces of a unit whose codes have so many bits, each quad's from its lowest bit up, and counts them.
constexpr int list_unit_pieces(int bits, UnitPiece* pieces = nullptr) {
  int count = 0;
  const auto add = [&](int line, int line_bit, int quad, int code_bit, int width) {
    if (pieces) pieces[count] = {line, line_bit, quad, code_bit, ((1U << width) - 1) * kEachByte};
    ++count;
  };
  const int per_line = 8 / bits, whole = per_line * bits;  // a line's whole quads, and their bits
  for (int quad = 0; quad < whole; ++quad) add(quad / per_line, quad % per_line * bits, quad, 0, bits);
  int placed = 0;  // of the other quads' bits
  for (int line = 0; line < bits; ++line) {
    for (int line_bit = whole; line_bit < 8;) {
      const int width = std::min(8 - line_bit, bits - placed % bits);
      add(line, line_bit, whole + placed / bits, placed % bits, width);
      line_bit += width, placed += width;
    }
  }
  return count;
}

template <int Bits>
inline constexpr auto kUnitPieces = [] {
  std::array<UnitPiece, list_unit_pieces(Bits)> pieces{};
  list_unit_pieces(Bits, pieces.data());
  return pieces;
}();

/// All that decides a matrix's packed form.
struct QuantizedShape {
  Coding coding;
  int64_t rows, depth;
  DType scale_type = DType::F32, zero_type = DType::U8;  ///< Of the operands of a matrix in groups.
};

/// The dense stored operands: the bytes, or the codes, the scales and any zero points.
template <class Byte>
using StoredOperands = std::array<Byte*, 3>;

/// How a scale or an offset is held. Nibbles of the two share a byte.
enum class FactorType : uint8_t { None, F32, F16, BF16, U8, I8, LowNibble, HighNibble };

/// weight = (level(code) - zero - group's zero) * scale + group's minimum, where a group's offset is one of the two.
struct CodePanels {
  struct Chunk {
    int64_t start, scales_at, offsets_at, codes_at;  ///< Bytes into the panel.
    int bytes, units, groups;
    std::array<uint8_t, kChunkHalves> group_of;  ///< For each half, counted from `first_group`.
    int64_t first_group;
    /// Where each half starts in a stored row, and the last ends. Those codes may reach beyond K.
    std::array<int64_t, kChunkHalves + 1> places;
  };

  explicit CodePanels(const QuantizedShape& shape);

  int64_t panel_count() const { return (shape.rows + kPanelRows - 1) / kPanelRows; }
  int64_t byte_count() const { return panel_count() * panel_bytes; }

  /// Makes a panel of the listed rows, at most 16. Other lanes are zero.
  void pack_panel(const StoredOperands<const uint8_t>& stored, std::span<const int64_t> rows, uint8_t* panel) const;
  /// Makes the panels of a run of rows, which starts a panel. `packed` is the whole matrix's.
  void pack(const StoredOperands<const uint8_t>& stored, int64_t first_row, int64_t rows, uint8_t* packed,
            int threads) const;
  /// The inverses, bit for bit.
  void unpack_panel(const uint8_t* panel, std::span<const int64_t> rows, const StoredOperands<uint8_t>& stored) const;
  void unpack(const uint8_t* packed, const StoredOperands<uint8_t>& stored) const;

  QuantizedShape shape;
  int bits = 0;
  Codebook codebook = Codebook::None;
  int flipped_bit = 0;  ///< Signed codes are made unsigned by flipping it, and adding it to `zero`.
  float zero = 0;
  FactorType scale_type = FactorType::None, offset_type = FactorType::None;
  bool offsets_are_zeros = false;
  /// Each chunk has an f16 that its scales are multiplied by, and another for any minimums, which are then subtracted.
  bool has_block_factors = false;
  bool splits_units = false;  ///< The halves of a unit may be in different groups.
  int64_t stored_row_bytes = 0, panel_bytes = 0;
  std::vector<Chunk> chunks;
};

constexpr int size_of(FactorType type) {
  switch (type) {
    case FactorType::None: return 0;
    case FactorType::F32: return 4;
    case FactorType::F16:
    case FactorType::BF16: return 2;
    default: return 1;
  }
}

}  // namespace cotan::cpu
