// A classifier's output layer with its cross-entropy and their gradients, for a chunk of the labelled rows at a time.
//
//    x              chunk               logits, and then their gradients           dx
//   ┌───┐          ┌───┐     W^T      ┌─────────────────────────────┐     W       ┌───┐
//   │▒▒▒│ labelled │▒▒▒│ ───────────► │                             │ ──────────► │▒▒▒│
//   │   │ ───────► │▒▒▒│              └──────────────┬──────────────┘             │ 0 │
//   │▒▒▒│          └───┘                             └─► added to dW and dbias    │▒▒▒│
//   └───┘                                                                         └───┘
#pragma once

#include <memory>
#include <variant>

#include "backends/cpu/kernels/decoded_weights.h"
#include "backends/cpu/kernels/gemm.h"

namespace cotan::cpu {

/// The formulas are in ops/linear_cross_entropy.h.
struct OutputLayerShape {
  int64_t rows, depth, classes, ignore_index;
  float smoothing, scale, cap;
  bool has_gradients;

  /// W [classes, depth] is in these panels, or else has these strides, or else its transpose went through
  /// `pack_matrix`.
  std::shared_ptr<const CodePanels> panels;
  std::optional<MatrixStrides> strides;
  DType weight_type = DType::F32;
};

struct OutputLayerOperands {
  const float* x;
  const int64_t* labels;
  const void* weights;
  const float* bias;  // may be null
  const float* dy;    // for the gradients
};

/// All are dense, and all but the losses may be null.
struct OutputLayerResults {
  float* losses;
  int64_t* best;
  float *dx, *dbias, *dweights;
};

class LinearCrossEntropy {
 public:
  LinearCrossEntropy(OutputLayerShape shape, int threads);
  size_t scratch_bytes() const { return products_offset_ + product_bytes_; }
  /// Throws for a label that is neither a class nor ignored.
  void run(const OutputLayerOperands& operands, const OutputLayerResults& results, void* scratch) const;

 private:
  using WeightProduct = std::variant<Gemm, DecodedProduct>;
  /// For a chunk of so many rows.
  struct Products {
    WeightProduct logits;
    std::optional<WeightProduct> dx;
    std::optional<Gemm> dweights;
  };
  struct Chunk;

  WeightProduct plan_product(int64_t rows, DecodedProduct::Pass pass) const;
  void find_losses(const Chunk& chunk, const OutputLayerOperands& operands, const OutputLayerResults& results) const;
  void find_gradients(const Chunk& chunk, const void* weights, const OutputLayerResults& results) const;

  OutputLayerShape shape_;
  int threads_;
  int64_t chunk_rows_, pitch_;      // of the logits' rows
  std::vector<Products> products_;  // for each number of strips, since the labels decide how long a chunk is
  // Scratch memory has the labelled rows' numbers, a chunk of x or dx, its logits, and what the products need.
  size_t x_offset_, logits_offset_, products_offset_, product_bytes_ = 0;
};

}  // namespace cotan::cpu
