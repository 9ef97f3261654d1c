// NVIDIA GPUs: generated kernels through NVRTC, cuBLASLt and cuDNN, replayed as CUDA graphs.
#pragma once

#include "compiler/backend.h"

namespace cotan {

const Backend& cuda_backend();

}  // namespace cotan
