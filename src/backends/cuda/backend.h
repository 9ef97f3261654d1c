// NVIDIA GPUs: generated kernels through NVRTC, cuBLASLt and cuDNN, replayed as CUDA graphs.
#pragma once

#include "compiler/backend.h"

namespace cotan {

const Backend& cuda_backend();

/// What a further program could use of a card that is available: what is free, and what cotan holds idle or shares
/// among its programs.
size_t cuda_free_bytes(int index);

}  // namespace cotan
