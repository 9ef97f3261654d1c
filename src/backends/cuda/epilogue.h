// A step's epilogue: the part that a library can do as it writes a product, or all of it for a kernel of our own.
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

/// Whether some of the step's epilogue would be left for a kernel after a library's product.
bool outlasts_library(const Site& site);

/// Lowers a step whose call takes an epilogue. `by_library` gives false to decline, and is then asked for the bare
/// product; after that `by_kernel` writes the site's own result.
void lower_with_epilogue(Site& site, const std::function<bool(const Epilogue&)>& by_library,
                         const std::function<void()>& by_kernel);

/// Source that defines `Parameters` and `work`, as `epilogue_dialect` says, and the arguments for those parameters.
struct PrintedEpilogue {
  std::string text;
  Arguments arguments;
  int lanes;
};

/// Its lanes divide `most_lanes` and the last axis of the call's result. A step without an epilogue gets an empty one.
PrintedEpilogue print_epilogue(Site& site, int most_lanes);

}  // namespace cotan::cuda
