// Running a kernel of the kernel IR on the CPU, on all threads or on one block of a call's result.
#pragma once

#include "backends/cpu/fused/adam_loop.h"
#include "backends/cpu/fused/tile_program.h"
#include "backends/cpu/kernels/epilogue.h"

namespace cotan::cpu {

/// Results repeat bit for bit for a thread count. Running allocates nothing.
class FusedKernel {
 public:
  /// `buffers` tell which accesses share memory.
  FusedKernel(const Kernel& kernel, std::span<const Buffer> buffers, int threads);

  size_t scratch_bytes() const;
  /// Whether an `AdamLoop` runs it, or does unless the step is skipped.
  bool is_adam() const { return adam_ || (if_flag_ && if_flag_->is_adam()); }

  /// `pointers` has the address of each access, with its offset applied. Scratch is aligned to a cache line.
  void run(void* const* pointers, void* scratch) const;
  /// Runs some rows and columns of a kernel that has no reductions, on the calling thread.
  void run_block(const ResultBlock& block, void* const* pointers, void* scratch, int worker) const;

 private:
  friend class TileRunner;
  struct TileShape {
    int64_t rows, columns;
  };

  void specialize_for_flag(const Kernel& kernel, std::span<const Buffer> buffers);
  bool flag_is_set(void* const* pointers) const;
  TileShape tile_shape(int64_t columns) const;
  void lay_out_scratch();
  void split_column_reductions();
  void run_with_column_reductions(void* const* pointers, char* scratch) const;
  void finish_column_reductions(void* const* pointers, char* scratch) const;
  /// Each part of a batch has a row of totals for each column reduction, this many bytes apart.
  size_t totals_stride() const;
  char* totals(char* scratch, int64_t batch, int64_t part) const;

  const StripMachine* machine_;
  TileProgram program_;
  std::optional<AdamLoop> adam_;
  int threads_;
  int64_t batches_, rows_per_batch_, columns_;
  bool needs_whole_rows_ = false, has_transposed_stream_ = false;
  double cycles_per_element_ = 0;
  TileShape tile_{};

  // A scalar flag, and the simpler kernel that runs when it is true.
  int flag_access_ = -1;
  std::shared_ptr<const FusedKernel> if_flag_;

  std::vector<size_t> slot_offsets_;
  size_t worker_bytes_ = 0, totals_bytes_ = 0;
  int64_t row_parts_ = 1, column_parts_ = 1;  // of each batch, where columns are reduced
};

/// Throws the error for an index outside an axis. `node` describes the gather or scatter.
[[noreturn]] void fail_index(std::string_view node, int64_t index, int64_t length);

}  // namespace cotan::cpu
