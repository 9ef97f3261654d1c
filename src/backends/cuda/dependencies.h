// Which operations may overlap, and which of those can share a launch. Operations are counted over all steps.
#pragma once

#include "backends/cuda/lowering.h"

namespace cotan::cuda {

/// For each operation, those that it must wait for.
std::vector<std::vector<int>> find_dependencies(const LoweredGraph& graph);

/// One operation, or several small launches of one kernel, such as an optimizer's for many parameters.
struct Bundle {
  std::vector<int> operations;
  std::vector<int> dependencies;  ///< Earlier bundles.
};
std::vector<Bundle> find_bundles(const LoweredGraph& graph);

/// How many launches like this one fit the parameters of one.
size_t bundle_capacity(const Operation& operation);

}  // namespace cotan::cuda
