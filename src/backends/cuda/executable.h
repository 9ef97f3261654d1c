// A graph compiled for a card.
#pragma once

#include "compiler/backend.h"

namespace cotan::cuda {

/// `None` does what a machine without cuBLASLt and cuDNN does.
enum class Libraries { Installed, None };

std::unique_ptr<Executable> make_executable(const Graph& graph, const CompileOptions& options,
                                            Libraries libraries = Libraries::Installed);

}  // namespace cotan::cuda
