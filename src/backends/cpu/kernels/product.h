// The driver of every packed matrix product: it blocks for the caches, packs B, and shares the work among threads.
//
// Its operands are addressed through index maps, so plain GEMM and the three passes of a convolution differ only in the
// maps that they hand in.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/index_map.h"
#include "backends/cpu/kernels/microkernel.h"

namespace cotan::cpu {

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
};

/// Rounds a count of floats up to whole cache lines, so that whatever follows them in scratch memory is aligned too.
constexpr int64_t whole_lines(int64_t floats) { return (floats + 15) / 16 * 16; }
/// The same, to an odd number of lines: things that far apart fall in different sets of a cache.
constexpr int64_t odd_lines(int64_t floats) { return whole_lines(floats) | 16; }

inline int64_t l2_floats() { return cache_sizes().l2_bytes / static_cast<int64_t>(sizeof(float)); }

class Product {
 public:
  Product(const ProductShape& shape, int threads);

  int64_t scratch_floats() const { return workers_ * worker_floats_ + partial_floats(); }
  void run(const float* a, const float* b, float* c, const Epilogue& epilogue, float* scratch) const;

  int64_t packed_floats() const;
  /// Lays B out as panels that each hold the whole depth, which no choice of blocks affects.
  void pack(const float* b, float* packed) const;

 private:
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

  void share_among_threads();
  void choose_blocks();
  int64_t task_count() const;
  int64_t partial_floats() const;
  Task task_at(int64_t index) const;
  const float* packed_block(const float* b, const Task& task, int64_t first_depth) const;
  void look_at_b(const float* b, const Task& task, int64_t first_depth, int64_t depth, Lookahead& lookahead) const;
  void run_task(const Operands& operands, int64_t index, int worker) const;
  void run_rows(const Operands& operands, const Task& task, BlockProduct block, int64_t first_depth, int worker) const;
  void add_partials(const Operands& operands) const;
  ResultBlock result_block(int64_t batch, Range rows, Range columns) const;

  ProductShape shape_;
  const Microkernels* kernels_;
  int64_t batches_, rows_, depth_, panels_;
  int threads_, workers_;
  bool b_in_place_ = false, copies_a_ = false;
  Cut row_cut_, column_cut_;
  int64_t splits_ = 1;  // of the depth, whose partial products are added at the end
  int64_t depth_block_ = 0, column_block_ = 0, row_group_ = 0;
  // A worker's scratch is its packed block of B, then its copy of some rows of A, then its block of C.
  int64_t panel_floats_ = 0, copy_floats_ = 0, worker_floats_ = 0;
};

}  // namespace cotan::cpu
