// A graph that is ready to run on an adapter.
#pragma once

#include "compiler/backend.h"

namespace cotan::webgpu {

/// The graph has been through the backend's `prepare`.
std::unique_ptr<Executable> make_executable(const Graph& graph, Device device);

}  // namespace cotan::webgpu
