// Runs a graph through a Core ML runner.
#pragma once

#include "backends/coreml/runner.h"
#include "compiler/backend.h"

namespace cotan::coreml {

/// The package is made by the first run, since that brings the weights to store in it.
std::unique_ptr<Executable> make_executable(const Graph& graph, const CompileOptions& options, const Runner& runner);

}  // namespace cotan::coreml
