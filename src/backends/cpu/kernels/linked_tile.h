// A register tile that reads both of its operands where they lie, for products too thin to repay any packing.
//
// A tile of C is the sum of several short products, one for each link. Tiles that read the same rows of A form one
// call.
//
//     links of tile 0       A + a₀ ▒▒▒▒ x ░░ B + b₀        links of tile 1       A + a₂ ▒▒▒▒ x ░░ B + b₂
//                         + A + a₁ ▒▒▒▒ x ░░ B + b₁
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "backends/cpu/kernels/microkernel.h"

namespace cotan::cpu {

/// The columns of a tile on every instruction set: one cache line.
inline constexpr int64_t kLinkedColumns = 16;

/// Where one product's operands start.
struct Link {
  int64_t a, b;
};

/// Fetches some runs of floats into L2, a share before each link, so that few lines are ever on their way at once.
class Fetcher {
 public:
  Fetcher(const float* first, int64_t runs, int64_t run_stride, int64_t run_floats, int64_t shares);

  void fetch_share() {
    for (int64_t left = share_; left > 0 && runs_ > 0;) {
      const int64_t count = std::min(left, run_lines_ - done_);
      uintptr_t line = run_ + done_ * kCacheLineBytes;
      for (int64_t index = 0; index < count; ++index, line += kCacheLineBytes)
        __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
      left -= count, done_ += count;
      if (done_ == run_lines_) done_ = 0, run_ += run_stride_, --runs_;
    }
  }

 private:
  uintptr_t run_, run_stride_;  // not pointers, since a run may leave its array
  int64_t runs_, run_lines_, share_;
  int64_t done_ = 0;  // of the current run
};

/// C[t, i, j] is the sum, over tile t's links and over k below `depth`, of a[link.a + a_rows[i] + k * a_step] times
/// b[link.b + k * b_step + j].
struct LinkedTiles {
  int64_t rows, depth;  // from 1 to kStripRows, and at least 1
  const float* a;
  const int64_t* a_rows;
  int64_t a_step;
  const float* b;
  int64_t b_step;
  const Link* links;
  std::span<const int64_t> link_counts;  // of each tile
  float* c;                              // C[t, i, j] = c[t * c_tile_stride + i * c_row_stride + j]
  int64_t c_tile_stride, c_row_stride;
  bool adds;  // to what C holds
};

using LinkedKernel = void (*)(const LinkedTiles& tiles, Fetcher& fetcher);

LinkedKernel linked_kernel(Isa isa);

}  // namespace cotan::cpu
