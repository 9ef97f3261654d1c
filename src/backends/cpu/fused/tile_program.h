// A kernel as the CPU runs it: a list of phases that take one tile of the domain from its loads to its stores.
//
// A tile is a few rows, or part of one, and small enough to stay in L1. Each value that outlives an instruction has a
// slot, in which the tile is one flat array. A slot is the tensor's own memory where the tile is contiguous there, and
// otherwise a buffer that a strided copy fills or drains.
#pragma once

#include "backends/cpu/fused/blocks.h"
#include "backends/cpu/fused/strips.h"
#include "compiler/schedule.h"

namespace cotan::cpu {

/// How an access moves along a run of axes that is counted as one.
class AxisWalk {
 public:
  /// Evenly spaced elements.
  struct Run {
    int64_t offset, stride, length;
  };

  /// Runs of one length, evenly spaced.
  struct Sheet {
    Run first;
    int64_t runs, run_stride;
  };

  AxisWalk() = default;
  AxisWalk(const Shape& domain, const Strides& strides, int first_axis, int end_axis);

  /// The longest run from this position on.
  Run from(int64_t position) const {
    if (rank_ > 1) return from_any_axis(position);
    return {position * strides_[0], strides_[0], sizes_[0] - position};
  }
  /// The largest sheet from this position on, of at most `count` elements.
  Sheet sheet_from(int64_t position, int64_t count) const;
  bool is_one_run() const { return rank_ == 1; }
  bool stands_still() const { return rank_ == 1 && strides_[0] == 0; }

 private:
  Run from_any_axis(int64_t position) const;

  int rank_ = 1;
  Strides sizes_{1}, strides_{};  // innermost first
};

/// A constant as memory of that type has it, in the first bytes.
uint64_t stored_form(Scalar value, DType dtype);

/// The link between an access and a slot.
struct Stream {
  int access = -1;        ///< -1 for a constant.
  uint64_t constant = 0;  ///< In the form that memory has it.
  int slot = 0;
  AxisWalk rows, columns;
  CopyBlock copy = nullptr;
  bool is_buffered = false;  ///< For a store: it shares memory with a load that later phases still read.
};

struct SlotSpec {
  uint8_t element_bytes;
  bool per_row;
  bool is_one_strip;  ///< It has the same value everywhere, or lives only within one strip.
};

struct Phase {
  enum class Kind : uint8_t {
    Strips,         ///< Runs the code from `first_instruction`.
    Index,          ///< Writes the element numbers of `stream` to `to`, plus `offset`.
    Gather,         ///< Reads the table `stream` at the indices in `from`.
    Move,           ///< Copies a slot, repeating each row's value along the row if only `from` is per row.
    ReduceRows,     ///< From `from` to the per-row slot `to`.
    ReduceColumns,  ///< From `from` into the totals of `TileProgram::column_stores[to]`.
  };
  Kind kind;
  bool per_row = false;
  bool is_wide = false;  ///< For strips.
  int from = -1, to = -1;
  int first_instruction = 0;
  int stream = -1;  ///< An index into `TileProgram::tables`.
  int64_t offset = 0;
  int lookup = -1;
  CopyBlock copy = nullptr;
  BlockReduction reduction;
};

/// The end of a column reduction. Its stream's rows are the batches.
struct ColumnStore {
  Stream stream;
  BlockReduction reduction;
  DType dtype;
};

struct TileProgram {
  std::vector<SlotSpec> slots;
  std::vector<Stream> loads, stores, tables;
  std::vector<ColumnStore> column_stores;
  std::vector<Lookup> lookups;
  std::vector<Phase> phases;
  std::vector<StripInstruction> code;
  int cost = 0;  ///< Of each element, in simple instructions.
};

/// `buffers` tell which accesses share memory. Instructions that no store needs are left out.
TileProgram make_tile_program(const Kernel& kernel, std::span<const Buffer> buffers, Isa isa);

/// Whether a tile program can hold this elementwise op, reduction, gather or iota.
bool can_interpret(const Node& node, std::span<const TensorType> operands);

}  // namespace cotan::cpu
