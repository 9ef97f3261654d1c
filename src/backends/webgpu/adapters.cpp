// Asks wgpu-native for its adapters, once.
#include "backends/webgpu/adapters.h"

#include <algorithm>

#include "ir/format.h"
#include "platform/graphics.h"

namespace cotan::webgpu {
namespace {

using wgpu::api;

// Too high a guess only splits some sums more than is needed. Too low a one leaves much of a large card idle.
int guess_processors(wgpu::AdapterType type) {
  if (type == wgpu::AdapterType::Cpu) return 2;
  return type == wgpu::AdapterType::Discrete ? 128 : 32;
}

const char* name_of(wgpu::Driver driver) {
  if (driver == wgpu::Driver::Vulkan) return "Vulkan";
  return driver == wgpu::Driver::Metal ? "Metal" : "Direct3D 12";
}

Adapter describe(wgpu::Adapter handle) {
  wgpu::AdapterInfo info{};
  wgpu::Limits limits{};
  api().get_info(handle, &info);
  api().get_limits(handle, &limits);
  const Abilities abilities{.buffer_bytes = limits.buffer_bytes,
                            .binding_bytes = limits.storage_binding_bytes,
                            .bindings = limits.storage_buffers,
                            .groups_per_axis = limits.groups_per_axis,
                            .shared_bytes = limits.shared_bytes,
                            .has_int64 = api().has_feature(handle, wgpu::Feature::Int64) != 0,
                            .has_f16 = api().has_feature(handle, wgpu::Feature::F16) != 0,
                            .has_timestamps = api().has_feature(handle, wgpu::Feature::Timestamps) != 0,
                            .is_emulated = info.type == wgpu::AdapterType::Cpu,
                            .processors = guess_processors(info.type)};
  const bool is_usable = std::min(limits.group_size, limits.group_sides[0]) >= kGroupSize &&
                         abilities.bindings >= Abilities().bindings &&
                         abilities.shared_bytes >= Abilities().shared_bytes;
  std::string detail = fmt::format("{} through {}", info.name.view(), name_of(info.driver));
  api().free_info(info);
  if (!is_usable) detail += " is below WebGPU's default limits for compute shaders";
  if (abilities.is_emulated) detail += ", emulated on the CPU";
  if (!abilities.has_int64) detail += ", with i64 narrowed to 32 bits";
  detail += "; wgpu-native " + wgpu::library_version();
  return {{Device::Gpu, is_usable, std::move(detail), abilities.is_emulated}, handle, abilities};
}

std::vector<Adapter> survey(DeviceKind kind) {
  const bool is_metal = kind == DeviceKind::Metal;
  const auto none = [&](std::string reason) { return std::vector<Adapter>{{{{kind}, false, std::move(reason)}}}; };
  if (is_metal && !system_has_metal()) return none("Metal is only on Apple's systems; here, use gpu");
  if (auto problem = wgpu::library_problem()) return none(std::move(*problem));

  keep_vulkan_quiet();
  const wgpu::InstanceExtras extras{.drivers = wgpu::kMetal | (is_metal ? 0 : wgpu::kVulkan | wgpu::kDirect3D)};
  const wgpu::InstanceDescriptor descriptor{&extras};
  const wgpu::Instance instance = api().create_instance(&descriptor);
  std::vector<wgpu::Adapter> handles(instance ? api().list_adapters(instance, nullptr, nullptr) : 0);
  if (handles.empty()) {
    return none(system_has_metal() ? "wgpu-native found no Metal adapter"
                                   : "wgpu-native found no adapter; install the Vulkan loader and the GPU's Vulkan "
                                     "driver (on Debian, libvulkan1, and mesa-vulkan-drivers for AMD and Intel)");
  }
  api().list_adapters(instance, nullptr, handles.data());

  std::vector<Adapter> found;
  for (const wgpu::Adapter handle : handles) {
    Adapter adapter = describe(handle);
    const auto is_slower = [&](const Adapter& other) {
      return std::pair(other.status.available, other.abilities.processors) <
             std::pair(adapter.status.available, adapter.abilities.processors);
    };
    const auto place = std::ranges::find_if(found, is_slower);
    found.insert(place, std::move(adapter));
  }
  for (int index = 0; index < std::ssize(found); ++index) found[index].status.device = {kind, index};
  return found;
}

}  // namespace

const std::vector<Adapter>& adapters(DeviceKind kind) {
  if (kind == DeviceKind::Metal) {
    static const auto& of_metal = *new std::vector(survey(kind));
    return of_metal;
  }
  static const auto& all = *new std::vector(survey(kind));
  return all;
}

std::optional<std::string> Abilities::binding_problem(size_t bytes) const {
  const uint64_t most = std::min(binding_bytes, buffer_bytes);
  if (aligned(bytes) <= most) return std::nullopt;
  return fmt::format("{} bytes, but the adapter's {} is {}", bytes,
                     most == binding_bytes ? "maxStorageBufferBindingSize" : "maxBufferSize", most);
}

}  // namespace cotan::webgpu
