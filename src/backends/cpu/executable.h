// A graph compiled for the CPU.
#pragma once

#include "compiler/backend.h"

namespace cotan::cpu {

/// The graph has only primitives, and composites that the backend claims.
std::unique_ptr<Executable> make_executable(const Graph& graph, int threads);

}  // namespace cotan::cpu
