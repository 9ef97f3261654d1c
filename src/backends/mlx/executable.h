// A prepared graph as instructions for the module.
#pragma once

#include "compiler/backend.h"

namespace cotan::mlx {

/// MLX counts an axis in 32 bits, and any array may have to be flattened to one.
inline constexpr int64_t kMostElements = INT32_MAX;

/// Uninitialised memory that MLX reads in place. The host can reach it too.
Tensor allocate_tensor(const TensorType& type);

std::unique_ptr<Executable> make_executable(const Graph& graph, const CompileOptions& options);

}  // namespace cotan::mlx
