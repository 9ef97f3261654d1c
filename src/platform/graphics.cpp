// GPUs as Linux and macOS show them.
#include "platform/graphics.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "platform/library.h"

namespace cotan {

bool system_has_metal() {
#ifdef __APPLE__
  return true;
#else
  return false;
#endif
}

bool system_may_have_gpu() {
  // Most drivers, NVIDIA's own, and Windows' under WSL.
  constexpr std::array kDeviceFiles{"/dev/dri", "/dev/nvidiactl", "/dev/dxg"};
  return system_has_metal() ||
         std::ranges::any_of(kDeviceFiles, [](const char* path) { return access(path, F_OK) == 0; });
}

void keep_vulkan_quiet() {
  if (system_has_metal() || environment_variable("XDG_RUNTIME_DIR").starts_with('/')) return;
  setenv("NODEVICE_SELECT", "1", /*replace=*/0);  // NOLINT(concurrency-mt-unsafe)
}

}  // namespace cotan
