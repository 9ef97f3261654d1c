// Loads MLX and the module that links it, or says why that cannot be done.
#pragma once

#include <functional>

#include "backends/mlx/module.h"
#include "cotan/session.h"

namespace cotan::mlx {

/// Why this build has no module, or nothing if it has one. Loads nothing.
std::optional<std::string> missing_from_build();

const DeviceStatus& device_status();

/// Calls `body` with the module, which must be available. What MLX throws becomes an `Error`.
void with_module(const std::function<void(Module&)>& body);

}  // namespace cotan::mlx
