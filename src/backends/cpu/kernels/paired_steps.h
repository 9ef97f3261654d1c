// The products of a recurrent pass, by pairing (paired_tiles.h). Its weights are scaled once for all the steps, so this
// pays with far fewer rows than a `PairedProduct` needs.
#pragma once

#include <span>

#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/paired_tiles.h"

namespace cotan::cpu {

/// The rows of a tensor that a step's cells will read or write.
struct StepTraffic {
  const float* first_row;  // or null
  int64_t blocks;          // of `width` floats, in a row of one direction
};

class PairedSteps {
 public:
  /// Whether it can multiply so many rows by square matrices of this width, and is quicker on this machine.
  static bool suits(int64_t width, int64_t rows);

  /// `matrix` is one gate's. Forward, each gate gives sums of its own. Backward, each has its own block of a row of the
  /// left operand, and all add up.
  PairedSteps(const Matrix& matrix, int64_t directions, int64_t gates, bool is_backward);

  int64_t packed_floats() const { return directions_ * gates_ * blocks_ * block_floats_; }
  void pack(const float* weights, float* packed, int threads) const;

  int64_t scratch_floats(int64_t rows) const;

  struct Step {
    int64_t direction, rows;
    const float* passed;  // its rows lie as in a tensor [rows, directions, ...]
    float* sums;
    int64_t sums_pitch, gate_pitch;
    bool starts_at_the_end;  // of the weights
    std::span<const StepTraffic> coming;
  };
  void multiply(const Step& step, const float* packed, float* scratch) const;

 private:
  Matrix matrix_;
  int64_t directions_, gates_;
  bool is_backward_;
  int64_t blocks_, block_floats_;  // a matrix is cut into blocks of columns
  const paired::Kernels& kernels_;
  const Microkernels& packer_;
};

}  // namespace cotan::cpu
