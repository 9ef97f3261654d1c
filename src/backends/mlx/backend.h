// Apple's MLX.
#pragma once

#include "compiler/backend.h"

namespace cotan {

const Backend& mlx_backend();

}  // namespace cotan
