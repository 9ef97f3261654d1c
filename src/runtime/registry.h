// Which backend serves which device.
#pragma once

#include "compiler/backend.h"

namespace cotan {

/// The backend of a device that is available. Otherwise it throws, saying why not.
const Backend& available_backend(Device device);

/// How much more memory a card could give this process. Nothing for the host, and where the device does not say.
std::optional<size_t> free_device_bytes(Device device);

/// Has the devices give back what they keep for later programs.
void release_idle_devices();

/// The device that `Device::Auto` stands for.
Device best_device();

}  // namespace cotan
