// x W^T in integers, for x [rows, K] and block-quantized matrices W [N, K]: x is rounded to 8 or 16 bits.
#pragma once

#include <memory>
#include <optional>

#include "backends/cpu/kernels/gating.h"
#include "backends/cpu/kernels/rounded_kernels.h"

namespace cotan::cpu {

/// Enough for a layer's queries, keys and values. More would keep results in memory long before they are wanted.
inline constexpr int kMostSiblings = 4;

/// Matrices that differ only in their rows, and multiply one x. Each gives a result.
struct Siblings {
  std::vector<std::shared_ptr<const CodePanels>> matrices;
  /// With this there are two of one size, and the one result is gate(x W0^T) * (x W1^T).
  std::optional<Activation> gate;
};

class RoundedProduct {
 public:
  struct Operands {
    const float* x;
    const void* const* packed;  ///< For each matrix.
    void* const* results;
    const Epilogue& epilogue;  ///< Of the first result.
    void* scratch;
  };

  /// Whether x may be rounded, and that is quicker than a `DecodedProduct`. `activation_bits` is as in
  /// `QuantizedAttributes`.
  static bool suits(const CodePanels& panels, int64_t rows, int activation_bits);

  RoundedProduct(const Siblings& siblings, int64_t rows, int activation_bits, int threads);

  /// What x is rounded to: 8 or 16.
  int code_bits() const { return kernels_.code_bits; }
  size_t scratch_bytes() const { return rounded_bytes_ + threads_ * worker_bytes_; }
  void run(const Operands& operands) const;

 private:
  /// Where a piece lies.
  struct Place {
    int result;
    int64_t column;
  };

  const CodePanels& coding() const { return *matrices_[0]; }
  int64_t piece_count() const { return first_pieces_[kMostSiblings]; }
  void cut_into_pieces(int64_t width);
  void plan_streams();
  void plan_tiles();

  Place place_of(int64_t piece) const;
  ResultBlock columns_of(int result, int64_t first_piece, int64_t end_piece) const;
  RoundedRows strips_from(const Operands& operands, int64_t first, int64_t count) const;
  void round_strips(const Operands& operands, int64_t begin, int64_t end) const;

  void run_streams(const Operands& operands) const;
  void multiply_side_by_side(const Operands& operands, std::span<const int64_t> pieces) const;

  void run_tiles(const Operands& operands) const;
  void run_tile_task(const Operands& operands, int64_t task, int worker) const;
  Upcoming upcoming(const Operands& operands, int64_t piece, int way, int64_t chunk) const;

  std::array<std::shared_ptr<const CodePanels>, kMostSiblings> matrices_;
  RoundedKernels kernels_;
  GateKernel gate_;  // null without a gate
  int ways_;         // the matrices behind each result
  int threads_;
  std::optional<Streams> streams_;  // for a few rows
  int64_t rows_;
  int64_t piece_width_ = 0;
  std::array<int64_t, kMostSiblings> columns_{};           // of each result
  std::array<int64_t, kMostSiblings + 1> first_pieces_{};  // of each result, and then their end
  int64_t strip_rows_ = 1, strips_;                        // strips are single rows where those are few
  int64_t row_blocks_ = 0, column_blocks_ = 0;
  int64_t rounded_bytes_ = 0, worker_bytes_ = 0;  // the rounded x is shared; for tiles, each worker has its sums
};

}  // namespace cotan::cpu
