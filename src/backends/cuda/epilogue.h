// The part of a step's epilogue that a library can do as it writes a product.
#pragma once

#include "backends/cuda/site.h"

namespace cotan::cuda {

/// `result` = relu(product + residual + bias), in the product's type. Then `rest` runs.
struct Epilogue {
  Argument result;
  std::optional<Argument> residual;  ///< Dense. It may be the result's own memory.
  std::optional<Argument> bias;      ///< Along the last axis.
  bool has_relu = false;
  std::optional<Kernel> rest;
};

/// Lowers a step whose call takes an epilogue. `by_library` gives false to decline, and is then asked for the bare
/// product; after that `by_kernel` writes the site's own result.
void lower_with_epilogue(Site& site, const std::function<bool(const Epilogue&)>& by_library,
                         const std::function<void()>& by_kernel);

}  // namespace cotan::cuda
