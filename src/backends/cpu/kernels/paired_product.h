// Large products with a quarter fewer multiplications, for cores whose adders lie idle beside their multipliers.
//
// paired_tiles.h has the method. It needs both operands copied and scaled, so each element is scaled only once. All
// threads first scale a slab of one operand, usually the smaller, and share it. Each task then scales its own blocks of
// the other, which stay in L2 while the slab passes. If B is the shared one:
//
//                          ┌────┬────┬────┬───┐
//                        B │░░░░│░░░░│░░░░│   │      ░ is the slab, in L3
//                          ├────┼────┼────┤   │
//                          │░░░░│░░░░│░░░░│   │
//          depth blocks    └────┴────┴────┴───┘
//         ┌─────┬─────┐    ┌────┬────┬────┬───┐
//    task │▒▒▒▒▒│     │    │▓▓▓▓│ →  │ →  │   │      ▒ is in L2, and the source of the next is prefetched meanwhile
//       A ├─────┴─────┤  C ├────┴────┴────┘   │      ▓ goes to the epilogue after the last depth block
//         └───────────┘    └──────────────────┘
#pragma once

#include "backends/cpu/kernels/product.h"

namespace cotan::cpu {

namespace paired {
struct Kernels;
struct Upcoming;
}  // namespace paired

/// C[rows, columns] = A[rows, depth] B. The rows of C are contiguous, and so are the rows or the columns of the others.
struct PairedShape {
  int64_t rows, columns, depth;
  int64_t a_row_stride, a_depth_stride = 1;
  int64_t b_depth_stride = 0, b_column_stride = 1;  // unless B comes from a `PanelSource`
  int64_t c_pitch;
};

class PairedProduct {
 public:
  /// The blocks that B is asked for start at multiples of this, both ways.
  static constexpr int64_t kGrain = 32;

  /// Whether pairing can gain on this machine and the active instruction set.
  static bool is_quicker_here();
  /// Whether it can compute the product on the active instruction set.
  static bool takes(const PairedShape& shape);
  /// Whether it can, and is quicker than a `Product` on this machine.
  static bool suits(const PairedShape& shape, int threads);

  PairedProduct(const PairedShape& shape, int threads);
  size_t scratch_bytes() const;
  void run(const float* a, const float* b, float* c, const Epilogue& epilogue, void* scratch) const;
  void run(const float* a, const PanelSource& b, float* c, const Epilogue& epilogue, void* scratch) const;

 private:
  enum Operand : uint8_t { A, B };
  struct Range {
    int64_t first, count;
    int64_t end() const { return first + count; }
  };
  /// An axis in nearly equal blocks, which start at multiples of a grain.
  struct Cut {
    int64_t size, grain, blocks;
    Range operator[](int64_t block) const;
    int64_t longest() const { return ceil_div(ceil_div(size, grain), blocks) * grain; }
  };
  /// Counts blocks: of the rows of A or the columns of B, and of the depth.
  struct Block {
    int64_t index, level;
  };
  struct Slab;

  Operand own() const { return shared_ == A ? B : A; }
  void share(Operand operand);
  double cycles() const;
  int64_t block_floats(Operand operand) const;
  int64_t slab_floats() const { return slab_width_ * slab_levels_ * block_floats(shared_); }
  void run_slabs(Slab slab) const;
  void scale(const Slab& slab, Operand operand, Block block, float* to) const;
  paired::Upcoming source_of(const Slab& slab, Block block) const;
  void run_task(const Slab& slab, int64_t index, int worker) const;

  PairedShape shape_;
  int threads_;
  const paired::Kernels* kernels_;
  const Microkernels* packer_;
  Operand shared_ = A;
  Cut depth_, across_[2] = {};                // the second for the rows of A, and the columns of B
  int64_t slab_width_ = 0, slab_levels_ = 0;  // the most blocks that a slab has, across and in depth
};

}  // namespace cotan::cpu
