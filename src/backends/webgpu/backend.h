// Any GPU, through WebGPU as wgpu-native implements it. The library is found at run time.
#pragma once

#include "compiler/backend.h"

namespace cotan {

const Backend& webgpu_backend();
/// The same, with only Metal's adapters.
const Backend& metal_backend();

}  // namespace cotan
