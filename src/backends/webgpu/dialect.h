// WGSL as a dialect of the kernel printer.
#pragma once

#include "codegen/printer.h"

namespace cotan::webgpu {

/// It prints `fn kernel(thread: i32, group: i32)`, for a `Shader` that has the parameters under their names.
const Dialect& dialect();

}  // namespace cotan::webgpu
