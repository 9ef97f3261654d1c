// Finds wgpu-native, and checks that it is the version that api.h describes.
#include "backends/webgpu/api.h"

#include <fmt/core.h>

#include <atomic>

namespace cotan::webgpu::wgpu {
namespace {

static_assert(sizeof(InstanceExtras) == 112 && sizeof(AdapterInfo) == 96 && sizeof(Limits) == 152 &&
              sizeof(DeviceDescriptor) == 144 && sizeof(PipelineDescriptor) == 80 && sizeof(Binding) == 56);

constexpr const char* kAdvice = "`pip install 'wgpu>=0.32,<0.34'`";

std::atomic<bool> has_stopped = false;

}  // namespace

const Functions& api() {
  static const Functions& functions = *new Functions{Library::find(
      {.files = {library_file("wgpu_native-release"), library_file("wgpu_native")}, .wheel_folder = "wgpu/resources"})};
  return functions;
}

std::string library_version() {
  const uint32_t version = api().get_version();
  return fmt::format("{}.{}.{}.{}", version >> 24, version >> 16 & 255, version >> 8 & 255, version & 255);
}

std::optional<std::string> library_problem() {
  if (api().get_version && api().get_version() >> 24 != kMajorVersion) {
    return fmt::format("wgpu-native ({}) is version {}, but cotan needs {}; {}", api().library.path(),
                       library_version(), kMajorVersion, kAdvice);
  }
  if (!api().library) return fmt::format("wgpu-native {}; {}", api().library.problem(), kAdvice);
  return std::nullopt;
}

void stop_releasing() { has_stopped = true; }
bool is_releasing() { return !has_stopped; }

}  // namespace cotan::webgpu::wgpu
