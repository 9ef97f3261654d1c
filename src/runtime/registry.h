// Which backend serves which device.
#pragma once

#include "compiler/backend.h"

namespace cotan {

/// The backend of a device that is available. Otherwise it throws, saying why not.
const Backend& available_backend(Device device);

/// The device that `Device::Auto` stands for.
Device best_device();

}  // namespace cotan
