// A kernel's instructions in the strip machine's own terms: on lanes, with conversions and roundings spelled out, and
// with multiplications merged into the additions that use them.
#pragma once

#include "backends/cpu/fused/strips.h"
#include "codegen/kernel.h"

namespace cotan::cpu {

struct Term {
  enum class Kind : uint8_t {
    Leaf,    ///< A constant, index, load or gather, as memory has it.
    Widen,   ///< A narrow leaf as lanes.
    Op,      ///< `op`, on lanes.
    Spread,  ///< A per-row value at each column.
    Reduce,  ///< Along rows or down columns.
    Store,
  };
  Kind kind;
  DType dtype;  ///< That of memory for a leaf or store, and otherwise that of the lanes: I64 for a wide mask.
  bool per_row = false;
  std::array<int, 3> operands{-1, -1, -1};
  StripOp op;
  Instruction source;  ///< For a leaf, reduction or store.

  std::span<const int> inputs() const {
    return {operands.data(), static_cast<size_t>((operands[0] >= 0) + (operands[1] >= 0) + (operands[2] >= 0))};
  }
};

/// In dependency order, and only those that a store needs.
std::vector<Term> make_terms(const Kernel& kernel, const StripMachine& machine);

}  // namespace cotan::cpu
