// The MLX call for each instruction.
#pragma once

#include <mlx/ops.h>

#include "backends/mlx/instruction.h"

namespace cotan::mlx {

namespace mx = ::mlx::core;
using Arrays = std::vector<mx::array>;

mx::Dtype dtype_for(DType dtype);
mx::Shape shape_for(std::span<const int64_t> sizes);

/// An array with a copy of the data.
mx::array copy_of(const void* data, const TensorType& type);

/// The instruction's result, not yet evaluated.
mx::array apply(const Instruction& instruction, const Arrays& operands, mx::Stream stream);

}  // namespace cotan::mlx
