// The driver of every packed matrix product: it blocks for the caches, packs B, and shares the work among threads.
//
// Its operands are addressed through index maps, so plain GEMM and the three passes of a convolution differ only in the
// maps that they hand in. product_blocking.cpp gives the reason for each size.
//
// The work is a grid of cells, one for each thread. A cell is cut into tasks, and a task goes down B block by block:
//
//                                      column block
//                                  ┌───┬───────┬───┐
//                                B │   │░░░░░░░│   │ depth block   ░ stays in L2, as panels
//                                  │   ├───────┤   │
//                                  │   │       │   │               the next one is prefetched meanwhile
//                  depth block     └───┴───────┴───┘
//                  ┌─────┬─────┐   ┌───┬───────┬───┐
//      row group   │▒▒▒▒▒│     │   │   │▓▓▓▓▓▓▓│   │               ▒ is in L1, a strip at a time
//                A ├─────┤     │ C │   ├───────┤   │               ▓ goes to the epilogue after the last depth block
//                  └─────┴─────┘   └───┴───────┴───┘
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/half_microkernel.h"
#include "backends/cpu/kernels/index_map.h"

namespace cotan::cpu {

/// A rectangle of B.
struct PanelBlock {
  int64_t first_depth, depth, first_column, columns;
};

/// A B that is stored in a form of its own, and decoded a block at a time, in cache.
struct PanelSource {
  /// Writes the block's element [k, j] to panels[j / W * depth * W + k * W + j % W], where W is `panel_columns`, and
  /// zeros to the rest of the last vector of each row. Several threads call it at once.
  FunctionRef<void(const PanelBlock& block, float* panels)> decode;
};

/// An A that is made a group of rows at a time, in cache.
struct RowSource {
  /// Writes the block, whose columns are a range of the depth, with its rows `pitch` apart. Several threads call it at
  /// once.
  FunctionRef<void(const ResultBlock& block, float* to, int64_t pitch)> make;
};

/// The blocks that a `PanelSource` is asked for start at multiples of these, and at a whole panel.
struct Grain {
  int64_t depth = 1;  // up to 512
  int64_t columns = 1;
};

/// C[g, i, j] = sum over k of A[g, i, k] B[g, k, j], where each index finds its offset in its own map.
struct ProductShape {
  IndexMap a_batch, a_rows, a_depth;
  IndexMap b_batch, b_depth;
  int64_t columns = 0, b_column_stride = 1;
  IndexMap c_batch, c_rows;
  /// B comes from Product::pack.
  bool b_is_packed = false;
  /// The batch is a convolution's groups: each has its own packed B, and its own run of the epilogue's columns.
  bool is_grouped = false;
  /// C[g, i, j] is at c_batch[g] + j * rows + i. There is then no epilogue.
  bool c_is_transposed = false;
  /// Of B, packed or not: F32, F16 or BF16.
  DType b_type = DType::F32;
  /// If set, B comes from a `PanelSource`, is the same for the whole batch, and needs no maps.
  std::optional<Grain> b_grain;
  /// A is one matrix that comes from a `RowSource`, and its maps only give its sizes.
  bool a_is_made = false;
};

/// Rounds a count of floats up to whole cache lines, so that whatever follows them in scratch memory is aligned too.
constexpr int64_t whole_lines(int64_t floats) { return (floats + 15) / 16 * 16; }
/// The same, to an odd number of lines: things that far apart fall in different sets of a cache.
constexpr int64_t odd_lines(int64_t floats) { return whole_lines(floats) | 16; }

inline bool is_contiguous(const IndexMap& map) { return map.is_uniform() && map.inner_stride() == 1; }

/// For cost models: what one more parallel loop takes on many cores, with the wait for its slowest thread.
inline constexpr double kHandOffCycles = 4000;

inline int64_t l2_floats() { return cache_sizes().l2_bytes / static_cast<int64_t>(sizeof(float)); }

class Product {
 public:
  Product(const ProductShape& shape, int threads);

  int64_t scratch_floats() const { return workers_ * worker_floats_ + partial_floats() + shared_floats(); }
  void run(const float* a, const void* b, float* c, const Epilogue& epilogue, float* scratch) const;
  void run(const float* a, const PanelSource& b, float* c, const Epilogue& epilogue, float* scratch) const;
  void run(const RowSource& a, const void* b, float* c, const Epilogue& epilogue, float* scratch) const;

  /// The memory that B takes when packed, whatever its type.
  int64_t packed_floats() const;
  /// Lays B out, in its own type, as panels that each hold the whole depth, which no choice of blocks affects.
  void pack(const void* b, void* packed) const;
  /// The inverse, on the calling thread.
  void unpack(const void* packed, void* b) const;

 private:
  /// A strip of A and its offsets take 32 bytes for each step of depth: half of a 32 KiB L1, with B streaming through
  /// the rest.
  static constexpr int64_t kDeepestBlock = 512;
  /// The rows of C that are finished, and handed to the epilogue's callback, at a time.
  static constexpr int64_t kRowGroup = 16 * kStripRows;
  /// Of the depth. It bounds a table on the way to their sum.
  static constexpr int64_t kMostSplits = 256;
  /// To write a partial sum, and for another core to fetch and add it.
  static constexpr double kCyclesPerPartial = 3;

  /// How blocks of B reach the microkernel.
  enum class Supply : uint8_t {
    Packed,    ///< They are read where `pack` put them.
    Streamed,  ///< The same, but in 16 bits and for so few rows that none is used again.
    OnePanel,  ///< B is not packed, but lies as one panel would.
    Rows,      ///< B meets too few rows to repay packing, and is read along its own.
    Copied,    ///< Each is packed into the worker's scratch.
    Shared,    ///< Several threads would copy each, so together they first pack all of B into scratch.
    Decoded,   ///< Each is written there by a `PanelSource`.
  };
  /// The largest share of one thread.
  struct Cell {
    int64_t rows, columns, depth;
  };
  /// How one axis is cut: into `parts`, one for each group of threads, and each of those into `blocks`.
  struct Cut {
    int64_t parts = 1, blocks = 1;
  };
  struct Range {
    int64_t first, count;
  };
  struct Task {
    int64_t batch, split;
    Range rows, columns, depth;
  };
  struct Operands;
  /// Where a block of B is, or has been put.
  struct BlockOfB {
    const void* data;
    int64_t panel_stride, depth_stride;
  };

  // In product_blocking.cpp
  bool shares_packing(int64_t row_parts) const;
  double cell_cycles(int64_t row_parts, int64_t column_parts, int64_t splits) const;
  void share_among_threads();
  void choose_blocks();
  Supply choose_supply(const Cell& cell) const;
  int64_t block_elements() const;
  int64_t deepest_block(const Cell& cell) const;
  void lay_out_scratch(const Cell& cell);

  int64_t task_count() const;
  bool starts_a_run(int64_t index) const;
  int64_t partial_pitch() const { return round_up(shape_.columns, kernels_->lanes); }
  int64_t partial_floats() const;
  int64_t shared_floats() const { return supply_ == Supply::Shared ? packed_floats() : 0; }
  bool reads_panels() const { return shape_.b_is_packed || supply_ == Supply::Shared; }
  Task task_at(int64_t index) const;
  const void* b_at(const void* b, int64_t offset) const;
  const void* packed_block(const void* b, const Task& task, int64_t first_depth) const;
  void pack_block(const void* b, const int64_t* offsets, int64_t depth, int64_t columns, void* panels,
                  int64_t panel_stride) const;
  BlockOfB fetch_block(const Operands& operands, const Task& task, Range depth, int worker) const;
  void look_at_b(const void* b, const Task& task, int64_t first_depth, int64_t depth, Lookahead& lookahead) const;
  void run_tasks(const void* a, const void* b, float* c, const Epilogue& epilogue, float* scratch) const;
  void run_task(const Operands& operands, int64_t index, int worker) const;
  void run_rows(const Operands& operands, const Task& task, BlockProduct block, BlockOfB b, int64_t first_depth,
                int worker) const;
  void multiply_first_group(BlockProduct& block, BlockOfB b, int64_t task_rows, float* wide) const;
  void add_partials(const Operands& operands) const;
  void add_partials(const Operands& operands, int64_t batch, Range rows, Range columns, int worker) const;
  ResultBlock result_block(int64_t batch, Range rows, Range columns) const;

  ProductShape shape_;
  const Microkernels* kernels_;
  const HalfMicrokernels* half_kernels_;  // null if B is f32
  int64_t batches_, rows_, depth_, panels_;
  Grain grain_;  // of every cut
  int threads_, workers_;
  Supply supply_ = Supply::Copied;
  bool copies_a_ = false;  // a group of rows at a time: it is column-major, or comes from a `RowSource`
  Cut row_cut_, column_cut_;
  int64_t splits_ = 1;  // of the depth, whose partial products are added at the end
  int64_t depth_block_ = 0, column_block_ = 0, row_group_ = 0;
  // A worker's scratch is its block of B in f32, that in 16 bits, its copy of some rows of A, and its block of C.
  int64_t halves_offset_ = 0, copy_offset_ = 0, staged_offset_ = 0, worker_floats_ = 0;
};

}  // namespace cotan::cpu
