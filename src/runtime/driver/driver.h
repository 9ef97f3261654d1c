// `Backend::compile` for any prepared graph. The host drives its loops and conds, in the same way for every device.
#pragma once

#include "compiler/backend.h"

namespace cotan {

std::unique_ptr<Executable> compile_executable(const Graph& prepared, const Backend& backend,
                                               const CompileOptions& options);

}  // namespace cotan
