// Where a row's part of a chunk lies, in its panel. Packing and unpacking share this.
#pragma once

#include "backends/cpu/kernels/code_panels.h"

namespace cotan::cpu {

inline constexpr int kF16Bytes = 2;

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
