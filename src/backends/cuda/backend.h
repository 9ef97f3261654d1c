// NVIDIA GPUs: generated kernels through NVRTC, cuBLASLt and cuDNN, replayed as CUDA graphs.
#pragma once

#include "compiler/backend.h"

namespace cotan {

const Backend& cuda_backend();

/// What a further program could use of a card that is available: what is free, and what cotan holds idle or shares
/// among its programs.
size_t cuda_free_bytes(int index);

/// The card that `Device::Auto` would take, if any works and has room.
std::optional<Device> best_cuda_card();

/// Gives the cards that have been used all that no tensor or program needs. It opens none.
void release_idle_cuda();

}  // namespace cotan
