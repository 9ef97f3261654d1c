// The check that keeps weights which training has spoiled out of every model and checkpoint.
#pragma once

#include "cotan/tensor.h"

namespace cotan {

/// Throws if an element of `tuned` is not finite, unless it was not so `before` training, as in a mask. That may be
/// null.
void require_still_finite(const std::string& name, const Tensor& tuned, const Tensor& before);

}  // namespace cotan
