// The part of wgpu-native's interface that cotan uses. It is declared here so that building needs no headers.
// Layouts and numbers change between major versions: these are those of `kMajorVersion`.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "platform/library.h"

namespace cotan::webgpu::wgpu {

inline constexpr uint32_t kMajorVersion = 29;

using Instance = struct OpaqueInstance*;
using Adapter = struct OpaqueAdapter*;
using Device = struct OpaqueDevice*;
using Queue = struct OpaqueQueue*;
using Buffer = struct OpaqueBuffer*;
using Module = struct OpaqueModule*;
using Pipeline = struct OpaquePipeline*;
using Layout = struct OpaqueLayout*;
using BindGroup = struct OpaqueBindGroup*;
using Encoder = struct OpaqueEncoder*;
using Pass = struct OpaquePass*;
using Commands = struct OpaqueCommands*;
using Queries = struct OpaqueQueries*;

enum class Feature : uint32_t { Timestamps = 9, F16 = 11, Int64 = 0x30026 };
enum class AdapterType : uint32_t { Unset, Discrete, Integrated, Cpu, Unknown };
enum class Driver : uint32_t { Unset, Direct3D = 4, Metal, Vulkan };
enum class ErrorType : uint32_t { Validation = 2, OutOfMemory };
inline constexpr uint32_t kSuccess = 1;

// Flags.
inline constexpr uint64_t kVulkan = 1, kMetal = 4, kDirect3D = 8;
inline constexpr uint64_t kMapRead = 1, kCopyFrom = 4, kCopyTo = 8, kUniform = 0x40, kStorage = 0x80, kResolve = 0x200;

struct Text {
  const char* data = nullptr;
  size_t size = 0;

  std::string_view view() const { return {data, data ? size : 0}; }
};

struct Extension {
  const void* next = nullptr;
  uint32_t type;
};

/// How every descriptor of an object begins.
struct Head {
  const void* extension = nullptr;
  Text label;
};

template <class... Arguments>
struct Callback {
  const void* extension = nullptr;
  uint32_t mode = 3;  // at any time
  void (*function)(Arguments..., Text message, void* data, void*);
  void* data;
  void* more_data = nullptr;
};

struct InstanceExtras {
  Extension head{.type = 0x30004};
  uint64_t drivers;
  uint64_t defaults[11] = {};
};

struct InstanceDescriptor {
  const InstanceExtras* extras;
  uint64_t defaults[3] = {};
};

struct AdapterInfo {
  void* extension;
  Text vendor, architecture, name, description;
  Driver driver;
  AdapterType type;
  uint32_t others[4];
};

struct Limits {
  void* extension;
  uint32_t of_textures_and_groups[11], storage_buffers, of_stages[2];
  uint64_t uniform_binding_bytes, storage_binding_bytes;
  uint32_t of_alignment_and_vertices[3];
  uint64_t buffer_bytes;
  uint32_t of_rendering[5], shared_bytes, group_size, group_sides[3], groups_per_axis, immediate_bytes;
};

struct DeviceDescriptor {
  Head head;
  size_t feature_count;
  const Feature* features;
  const Limits* limits;
  Head queue;
  Callback<const Device*, uint32_t> on_loss;
  struct {
    const void* extension = nullptr;
    void (*function)(const Device*, ErrorType, Text message, void*, void*);
    void* data[2] = {};
  } on_error;
};

struct BufferDescriptor {
  Head head;
  uint64_t usage, bytes;
  uint32_t is_mapped = 0;
};

struct Wgsl {
  Extension head{.type = 2};
  Text source;
};

struct PipelineDescriptor {
  Head head;
  const void* layout = nullptr;  // so it follows from the source
  const void* stage_extension = nullptr;
  Module module;
  Text entry;
  uint64_t constants[2] = {};
};

struct Binding {
  const void* extension = nullptr;
  uint32_t number;
  Buffer buffer;
  uint64_t offset, bytes;
  void* textures[2] = {};
};

struct BindGroupDescriptor {
  Head head;
  Layout layout;
  size_t count;
  const Binding* bindings;
};

struct QueriesDescriptor {
  Head head;
  uint32_t type = 2;  // timestamps
  uint32_t count;
};

struct Timestamps {
  const void* extension = nullptr;
  Queries queries;
  uint32_t start, end;
};

struct PassDescriptor {
  Head head;
  const Timestamps* timestamps;
};

struct Functions {
  Library library;

  uint32_t (*get_version)() = library["wgpuGetVersion"];
  Instance (*create_instance)(const InstanceDescriptor*) = library["wgpuCreateInstance"];
  size_t (*list_adapters)(Instance, const void*, Adapter*) = library["wgpuInstanceEnumerateAdapters"];
  uint32_t (*get_info)(Adapter, AdapterInfo*) = library["wgpuAdapterGetInfo"];
  void (*free_info)(AdapterInfo) = library["wgpuAdapterInfoFreeMembers"];
  uint32_t (*get_limits)(Adapter, Limits*) = library["wgpuAdapterGetLimits"];
  uint32_t (*has_feature)(Adapter, Feature) = library["wgpuAdapterHasFeature"];
  uint64_t (*request_device)(Adapter, const DeviceDescriptor*,
                             Callback<uint32_t, Device>) = library["wgpuAdapterRequestDevice"];
  void (*destroy_device)(Device) = library["wgpuDeviceDestroy"];
  uint32_t (*poll)(Device, uint32_t waits, const uint64_t* submission) = library["wgpuDevicePoll"];

  Queue (*get_queue)(Device) = library["wgpuDeviceGetQueue"];
  uint64_t (*submit)(Queue, size_t count, const Commands*) = library["wgpuQueueSubmitForIndex"];
  void (*write)(Queue, Buffer, uint64_t offset, const void*, size_t bytes) = library["wgpuQueueWriteBuffer"];
  float (*get_tick_nanoseconds)(Queue) = library["wgpuQueueGetTimestampPeriod"];

  Buffer (*create_buffer)(Device, const BufferDescriptor*) = library["wgpuDeviceCreateBuffer"];
  uint64_t (*map)(Buffer, uint64_t mode, size_t offset, size_t bytes,
                  Callback<uint32_t>) = library["wgpuBufferMapAsync"];
  const void* (*get_mapped)(Buffer, size_t offset, size_t bytes) = library["wgpuBufferGetConstMappedRange"];
  void (*unmap)(Buffer) = library["wgpuBufferUnmap"];
  void (*release_buffer)(Buffer) = library["wgpuBufferRelease"];

  Module (*create_module)(Device, const Head*, uint64_t checks) = library["wgpuDeviceCreateShaderModuleTrusted"];
  void (*release_module)(Module) = library["wgpuShaderModuleRelease"];
  Pipeline (*create_pipeline)(Device, const PipelineDescriptor*) = library["wgpuDeviceCreateComputePipeline"];
  void (*release_pipeline)(Pipeline) = library["wgpuComputePipelineRelease"];
  Layout (*get_layout)(Pipeline, uint32_t group) = library["wgpuComputePipelineGetBindGroupLayout"];
  void (*release_layout)(Layout) = library["wgpuBindGroupLayoutRelease"];
  BindGroup (*create_bind_group)(Device, const BindGroupDescriptor*) = library["wgpuDeviceCreateBindGroup"];
  void (*release_bind_group)(BindGroup) = library["wgpuBindGroupRelease"];
  Queries (*create_queries)(Device, const QueriesDescriptor*) = library["wgpuDeviceCreateQuerySet"];
  void (*release_queries)(Queries) = library["wgpuQuerySetRelease"];

  Encoder (*create_encoder)(Device, const Head*) = library["wgpuDeviceCreateCommandEncoder"];
  void (*copy)(Encoder, Buffer from, uint64_t offset, Buffer to, uint64_t its_offset,
               uint64_t bytes) = library["wgpuCommandEncoderCopyBufferToBuffer"];
  void (*clear)(Encoder, Buffer, uint64_t offset, uint64_t bytes) = library["wgpuCommandEncoderClearBuffer"];
  void (*resolve)(Encoder, Queries, uint32_t first, uint32_t count, Buffer,
                  uint64_t offset) = library["wgpuCommandEncoderResolveQuerySet"];
  Commands (*finish)(Encoder, const Head*) = library["wgpuCommandEncoderFinish"];
  void (*release_encoder)(Encoder) = library["wgpuCommandEncoderRelease"];
  void (*release_commands)(Commands) = library["wgpuCommandBufferRelease"];

  Pass (*begin_pass)(Encoder, const PassDescriptor*) = library["wgpuCommandEncoderBeginComputePass"];
  void (*set_pipeline)(Pass, Pipeline) = library["wgpuComputePassEncoderSetPipeline"];
  void (*set_bind_group)(Pass, uint32_t group, BindGroup, size_t,
                         const uint32_t*) = library["wgpuComputePassEncoderSetBindGroup"];
  void (*dispatch)(Pass, uint32_t x, uint32_t y, uint32_t z) = library["wgpuComputePassEncoderDispatchWorkgroups"];
  void (*end_pass)(Pass) = library["wgpuComputePassEncoderEnd"];
  void (*release_pass)(Pass) = library["wgpuComputePassEncoderRelease"];
};

/// None may be called if there is a `library_problem`.
const Functions& api();
/// With what to install.
std::optional<std::string> library_problem();
/// Such as "29.0.1.1".
std::string library_version();

/// From now on no object is released, since the process is ending and may have unloaded the driver.
void stop_releasing();
bool is_releasing();

template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

template <class Handle>
Owned<Handle> own(Handle handle, void (*release)(Handle)) {
  return {handle, [release](Handle released) {
            if (released && is_releasing()) release(released);
          }};
}

}  // namespace cotan::webgpu::wgpu
