// The driver of every integer matrix product and convolution but the depthwise one.
//
// A task multiplies a block of rows by a slab of 64 columns. Tasks with the same rows are consecutive, so a thread
// makes those ready once. Many rows are thus shared out by rows, and few by columns. No two share a small block.
//
//               slab 0   slab 1            A task takes the depth a chunk at a time, and each chunk
//   block 0   | task 0 | task 1 | ...      of B stays in L1 while the block's rows pass from L2. Each
//   block 1   | task n | ...               band of rows is finished as soon as its last chunk is added.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/integer_block.h"
#include "backends/cpu/kernels/window.h"

namespace cotan::cpu {

/// For each matrix, the rows of A are the patches of some images. A plain matrix is one image whose pixels are its
/// rows.
struct IntegerProductShape {
  int64_t matrices, images;
  Window window;
  int64_t channels, columns;
  int64_t a_matrix_stride, a_pixel_stride;
  bool a_is_signed, b_is_signed;
  /// The matrices are a convolution's groups, whose results lie side by side. Otherwise they follow one another.
  bool is_grouped;
};

/// How many blocks to cut rows into, given the most that one may have and the slabs that each is multiplied by.
int64_t count_row_blocks(int64_t rows, int64_t most_rows, int64_t slabs, int threads);

/// Workers' scratch is a multiple of this apart, so that from layer to layer each core mostly reuses its own.
inline constexpr int64_t kScratchPitch = 256 << 10;

class IntegerProduct {
 public:
  IntegerProduct(const IntegerProductShape& shape, int threads);

  size_t scratch_bytes() const { return (workers_ - 1) * round_up(scratch_.bytes, kScratchPitch) + scratch_.bytes; }
  void run(const IntegerOperands& operands, void* result, const IntegerEpilogue& epilogue, void* scratch) const;

 private:
  /// Where the parts of a worker's scratch start, after its Worker.
  struct ScratchLayout {
    int64_t sums = 0, row_sums = 0, runs = 0, bounds = 0, row_offsets = 0, excesses = 0, outliers = 0, patches = 0,
            bytes = 0;
  };
  struct Run;
  struct Worker;

  void choose_blocks(int threads);
  void lay_out_scratch();
  const uint8_t* matrix_of(const Run& run, const Worker& worker) const;
  const RunBounds* bounds_of(const Run& run, const uint8_t* panel) const;
  ByteRows read_rows(const Run& run, int64_t matrix, Interval rows, uint8_t* patches) const;
  bool suits_runs(const Run& run, Worker& worker) const;
  void prepare_rows(const Run& run, int64_t block, Worker& worker) const;
  void start_sums(const Run& run, Worker& worker, const uint8_t* slab, const ResultBlock& block) const;
  Worker& worker_of(const Run& run, int index) const;
  void run_task(const Run& run, int64_t task, int worker_index) const;
  void multiply_slab(const Run& run, Worker& worker, const uint8_t* slab, const uint8_t* next_slab, int64_t at) const;
  void multiply_band(const Run& run, Worker& worker, const IntegerBlock& block, const uint8_t* slab, int64_t first_row,
                     int64_t first_depth) const;

  IntegerProductShape shape_;
  Isa isa_;
  int64_t rows_, depth_, slabs_;
  PanelLayout panel_;
  int workers_ = 1;
  bool flips_a_, reads_in_place_;
  int64_t row_blocks_ = 0, block_rows_ = 0, chunk_depth_ = 0, patch_stride_ = 0;
  ScratchLayout scratch_;
};

}  // namespace cotan::cpu
