// An image's windows as the columns of a matrix, and the adjoint of that, which adds them back up.
//
//   unfold:   image [N, places..., C]  ->  [C x taps, N x outputs]
//   fold:     the other way
//
// The matrix may have more rows and columns than these, which `unfold` fills with zeros and `fold` ignores.
#pragma once

#include "backends/cuda/site.h"

namespace cotan::cuda {

/// Of the `BackendOp`.
struct UnfoldingAttributes {
  bool folds;
  WindowAttributes window;
  Shape output;  ///< Of a convolution with that window, channels last.
};
std::string describe(const UnfoldingAttributes& unfolding);

/// Whether `unfold` can read an image through this view, as it can one whose channels come first.
bool can_unfold(const View& image);
/// `unfold` needs an even number of columns.
void lower_unfolding(Site& site);

}  // namespace cotan::cuda
