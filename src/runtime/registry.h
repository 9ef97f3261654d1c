// Which backend serves which device.
#pragma once

#include "compiler/backend.h"

namespace cotan {

/// The backend of a device that is available. Otherwise it throws, saying why not.
const Backend& available_backend(Device device);

/// The policy by which a graph's types are rewritten for a device. bf16 has the range of f32, and on the CPU it is
/// quicker only as a way of storing frozen weights, which `prepare` sees to.
inline PrecisionPolicy policy_for_types(Device device, PrecisionPolicy policy) {
  return device.kind == DeviceKind::Cpu && policy == PrecisionPolicy::AutoMixedBf16 ? PrecisionPolicy::AlwaysF32
                                                                                    : policy;
}

/// The device that `Device::Auto` stands for.
Device best_device();

}  // namespace cotan
