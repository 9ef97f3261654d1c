// Kernels that only move elements: copies, transposes and fills, of any type.
#pragma once

#include "backends/cpu/fused/tile_program.h"

namespace cotan::cpu {

/// Goes straight from source to destination, where a fused kernel would go through a buffer.
class StridedCopy {
 public:
  /// Nothing unless the kernel is one load or constant, and one store.
  static std::optional<StridedCopy> from(const Kernel& kernel, int threads);

  /// `pointers` has the address of each access, with its offset applied.
  void run(void* const* pointers) const;

 private:
  /// One of the two axes of a block.
  struct Axis {
    int64_t size = 1, block = 1, from_stride = 0, to_stride = 0;
  };

  int from_access_ = -1, to_access_ = -1;
  uint64_t constant_ = 0;
  int64_t element_bytes_ = 0, outer_count_ = 1;
  AxisWalk from_outer_, to_outer_;
  Axis rows_, columns_;
  CopyBlock copy_ = nullptr;
  int threads_ = 1;
};

}  // namespace cotan::cpu
