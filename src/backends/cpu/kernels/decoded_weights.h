// What is done with a block-quantized matrix W [N, K] by decoding a few weights at a time to f32: exact products, and
// reading its rows.
#pragma once

#include <memory>

#include "backends/cpu/kernels/code_panels.h"
#include "backends/cpu/kernels/paired_product.h"

namespace cotan::cpu {

/// x W^T for x [rows, K], or backwards dy W for dy [rows, N]. Blocks of W are decoded as the f32 product needs them.
class DecodedProduct {
 public:
  enum class Pass : uint8_t { Forward, Backward };

  struct Options {
    std::optional<int64_t> pitch;  ///< Of the rows of y or dy, if they are not dense.
    bool may_pair;                 ///< Whether a `PairedProduct`, which rounds a little more, may take it.
  };

  DecodedProduct(std::shared_ptr<const CodePanels> panels, int64_t rows, Pass pass, int threads,
                 const Options& options = {});
  size_t scratch_bytes() const {
    return paired_ ? paired_->scratch_bytes() : product_.scratch_floats() * sizeof(float);
  }
  void run(const float* x, const uint8_t* packed, float* y, const Epilogue& epilogue, void* scratch) const;

 private:
  void decode_forward(const uint8_t* packed, const PanelBlock& block, float* to) const;
  void decode_backward(const uint8_t* packed, const PanelBlock& block, float* to) const;

  std::shared_ptr<const CodePanels> panels_;
  Pass pass_;
  Isa isa_;
  Product product_;
  std::optional<PairedProduct> paired_;
};

/// Writes `count` rows of W, dense. `row_at(i)` gives the number of the `i`th, and may throw.
class RowDecoder {
 public:
  using RowAt = FunctionRef<int64_t(int64_t)>;

  RowDecoder(std::shared_ptr<const CodePanels> panels, int64_t count, int threads);
  void run(const uint8_t* packed, RowAt row_at, float* rows) const;

  /// The same from the stored operands, of which only those rows are read.
  void run(const StoredOperands<const uint8_t>& stored, RowAt row_at, float* rows, void* scratch) const;
  size_t scratch_bytes() const { return threads_ * panels_->panel_bytes; }

 private:
  void decode_lanes(const uint8_t* panel, int first_lane, int64_t count, float* rows) const;

  std::shared_ptr<const CodePanels> panels_;
  int64_t count_;
  int threads_;
  Isa isa_;
};

}  // namespace cotan::cpu
