// Describes work to cuDNN as a graph of its operations, through its plain C interface.
#pragma once

#include "backends/cuda/site.h"

namespace cotan::cuda {

/// Why there is no cuDNN for this card, such as "was not found".
std::optional<std::string> cudnn_problem(const CardFacts& card);
/// Such as "9.19".
std::string cudnn_version();

/// cuDNN matches a graph against the patterns that it has kernels for, so the exact form matters.
/// Once it has refused a piece the rest is ignored, and `lower` gives false.
class CudnnGraph {
 public:
  /// Whether the site has a card, and the library is there.
  static bool is_usable(const Site& site);
  explicit CudnnGraph(Site& site);

  using Descriptor = void*;
  struct Tensor {
    Descriptor descriptor;
    View view;
  };
  // clang-format off
  enum class Pointwise : int {
    Add = 0, Mul = 1, Div = 6, Sub = 9, Exp = 13, Log = 15, Identity = 21, Relu = 100, AtLeast = 303, Index = 501,
    Select = 601,
  };
  // clang-format on
  enum class Reduction : int { Sum = 0, Max = 3 };

  /// Every stride counts, also on an axis of size 1.
  Tensor in_memory(const Argument& memory, DType dtype, const View& view);
  Tensor temporary(const View& view, DType dtype = DType::F32);
  Tensor scalar(float value);

  // Each of these gives its result, which by default is a temporary like its first operand.

  /// `Select` takes its condition last. `axis` is for `Index`.
  Tensor pointwise(Pointwise op, const std::vector<Tensor>& operands, const std::optional<Tensor>& result = {},
                   int64_t axis = -1);
  Tensor reduce(Reduction op, const Tensor& x, const Tensor& result);
  Tensor multiply(const Tensor& a, const Tensor& b, const Tensor& result);
  Tensor reshape(const Tensor& x, const Tensor& result);
  /// Of the three tensors, `kind` says which is the result.
  void convolve(OpKind kind, const WindowAttributes& window, const Tensor& x, const Tensor& w, const Tensor& y);

  /// Adds the graph to the site. Kernels that cuDNN must first compile take up to a second each, so they are used
  /// only if `may_compile`, and then never compared.
  bool lower(double flops, bool may_compile);

  class Parts;

 private:
  Tensor add_tensor(int64_t id, DType dtype, const View& view, int64_t alignment, bool is_temporary, bool is_scalar);

  Site& site_;
  std::shared_ptr<Parts> parts_;
  std::vector<Descriptor> operations_;
  Arguments arguments_;
  std::vector<int64_t> memory_ids_, scalar_ids_;
  std::vector<float> scalars_;
  std::optional<size_t> relu_result_;
  int64_t tensor_count_ = 0;
  DType stored_type_ = DType::F32;  // of the first tensor in memory
};

/// The strides of a dense view, with none left zero.
View packed_view(const Shape& shape);

}  // namespace cotan::cuda
