// What the system says about GPUs before any driver is loaded.
#pragma once

namespace cotan {

bool system_has_metal();

/// False if there is surely none. Loading drivers to find that out would take a tenth of a second.
bool system_may_have_gpu();

/// Call before Vulkan starts. Outside a desktop session, Mesa's layer that picks the display's GPU prints errors;
/// there, this turns the layer off, by setting NODEVICE_SELECT in the environment.
void keep_vulkan_quiet();

}  // namespace cotan
