// Host tensors that lie one after another in large pages.
#pragma once

#include <memory>

#include "cotan/tensor.h"

namespace cotan {

/// Most of a model's matrices are smaller than a large page, so each by itself would lie in small ones. Together they
/// are first touched in half the time, and read up to a tenth quicker.
///
/// A tensor is counted from when it is taken, and gives back its pages when it dies, just as any other.
class Slab {
 public:
  /// Makes room for these, in any order. Without types, every tensor is allocated by itself.
  explicit Slab(std::span<const TensorType> types = {});

  /// As `Tensor::empty`.
  Tensor take(const TensorType& type);
  /// The same for several, whose pages it brings in, each thread its own. Threads that fill a small tensor together
  /// would otherwise all wait for the same page.
  std::vector<Tensor> take_present(std::span<const TensorType> types, int threads);

  /// As `Tensor::frozen`, for a tensor that was taken and has been filled. It copies nothing.
  static Tensor frozen(Tensor taken);
  /// Once all is filled: keeps the system from making large pages again of those that are given back.
  void keep_holes();

 private:
  std::shared_ptr<void> block_;
  char *next_ = nullptr, *end_ = nullptr;
  char* present_ = nullptr;  // pages before this need no bringing in
};

}  // namespace cotan
