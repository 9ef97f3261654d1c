// The adapters that this machine has.
#pragma once

#include "backends/webgpu/abilities.h"
#include "backends/webgpu/api.h"
#include "cotan/session.h"

namespace cotan::webgpu {

struct Adapter {
  DeviceStatus status;
  wgpu::Adapter handle = nullptr;
  Abilities abilities;
};

/// For `Gpu` or `Metal`: the fastest kind of adapter first, or else one entry that says why there is none.
const std::vector<Adapter>& adapters(DeviceKind kind);

}  // namespace cotan::webgpu
