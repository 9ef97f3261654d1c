// x W^T, for x [rows, K] and a block-quantized W [N, K], in the quickest way that the bits allowed for x permit.
#pragma once

#include <memory>
#include <optional>

#include "backends/cpu/kernels/decoded_weights.h"
#include "backends/cpu/kernels/rounded_kernels.h"

namespace cotan::cpu {

class QuantizedProduct {
 public:
  /// `activation_bits` is as in `QuantizedAttributes`.
  QuantizedProduct(std::shared_ptr<const CodePanels> panels, int64_t rows, int activation_bits, int threads);

  /// "8-bit x", "16-bit x" or "exact".
  const char* method() const;
  size_t scratch_bytes() const;
  void run(const float* x, const uint8_t* packed, float* y, const Epilogue& epilogue, void* scratch) const;

 private:
  struct Operands;

  void plan_streams();
  void plan_tiles();
  int64_t rounded_bytes() const;
  RoundedRows strips_from(const void* units, int64_t first, int64_t count) const;
  char* scratch_of(const Operands& operands, int worker) const;
  void round_strips(const float* x, int64_t begin, int64_t end, char* units) const;
  void run_stream(const Operands& operands, int64_t task, int worker) const;
  void run_tiles(const Operands& operands, int64_t task, int worker) const;

  std::shared_ptr<const CodePanels> panels_;
  RoundedKernels kernels_;
  std::optional<DecodedProduct> exact_;
  int64_t rows_;
  int threads_;
  int64_t strip_rows_ = 1, strips_;  // strips are single rows where those are few
  int64_t row_blocks_ = 0, column_blocks_ = 0;
  // For tiles, the rounded x is shared and each worker has its sums. Otherwise each has its own rounded x.
  int64_t shared_bytes_ = 0, worker_bytes_ = 0;
};

}  // namespace cotan::cpu
