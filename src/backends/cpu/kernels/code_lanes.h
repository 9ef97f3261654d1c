// Where a row's part of a chunk lies, in its panel. Packing and unpacking share this.
#pragma once

#include <bit>

#include "backends/cpu/kernels/code_panels.h"

namespace cotan::cpu {

inline constexpr int kF16Bytes = 2;
inline constexpr uint32_t kEachByte = 0x01010101;

/// Some bits of each code of a quad, and their place in a unit.
struct UnitPiece {
  int line, line_bit;  ///< The bit is the lowest in each of the line's bytes.
  int quad, code_bit;
  uint32_t mask;
};

/// The pieces of a unit whose codes have `Bits` bits.
template <int Bits>
inline constexpr auto kUnitPieces = [] {
  std::array<UnitPiece, std::popcount(unsigned{Bits}) * kUnitQuads> pieces{};
  auto piece = pieces.begin();
  for (int width = 8; width > 0; width /= 2) {
    const int start = plane_start(Bits, width);
    for (int quad = 0; quad < kUnitQuads && (Bits & width) != 0; ++quad)
      *piece++ = {start + quad * width / 8, quad * width % 8, quad, start, ((1U << width) - 1) * kEachByte};
  }
  return pieces;
}();

/// One row's part of a chunk. `Byte` is const for reading it.
template <class Byte>
struct Lane {
  const CodePanels& panels;
  const CodePanels::Chunk& chunk;
  Byte* panel;
  int index;

  Byte* block_factor(int which) const { return panel + chunk.start + (which * kPanelRows + index) * kF16Bytes; }
  Byte* scale(int group) const { return factor(chunk.scales_at, panels.scale_type, group); }
  Byte* offset(int group) const { return factor(chunk.offsets_at, panels.offset_type, group); }
  Byte* factor(int64_t at, FactorType type, int group) const {
    return panel + at + (group * kPanelRows + index) * size_of(type);
  }
  Byte* unit(int unit) const { return panel + chunk.codes_at + unit * panels.bits * kLineBytes + 4 * index; }
};

}  // namespace cotan::cpu
