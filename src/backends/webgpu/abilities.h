// What an adapter can do, as far as lowering a graph depends on it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace cotan::webgpu {

/// Of every binding. No adapter may ask for more.
inline constexpr size_t kAlignment = 256;
/// The most threads in a group. Every adapter has so many.
inline constexpr int kGroupSize = 256;

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline size_t aligned(size_t bytes, size_t to = kAlignment) { return (bytes + to - 1) / to * to; }

/// By default, what WebGPU promises of any adapter.
struct Abilities {
  uint64_t buffer_bytes = 256 << 20;   ///< maxBufferSize
  uint64_t binding_bytes = 128 << 20;  ///< maxStorageBufferBindingSize
  uint32_t bindings = 8;               ///< maxStorageBuffersPerShaderStage
  uint32_t groups_per_axis = 65535;    ///< maxComputeWorkgroupsPerDimension
  uint32_t shared_bytes = 16384;       ///< maxComputeWorkgroupStorageSize
  bool has_int64 = false, has_f16 = false, has_timestamps = false;

  /// Whether it runs on the CPU. Mesa's driver for that ends a thread's loops after 65,535 turns in all.
  bool is_emulated = false;
  int processors = 16;  ///< A guess, since WebGPU does not say.

  /// The most turns that a thread's main loop should take.
  int64_t most_turns() const { return is_emulated ? 1 << 14 : INT32_MAX; }
  /// Why a kernel cannot bind so much, by the name of the limit.
  std::optional<std::string> binding_problem(size_t bytes) const;
};

}  // namespace cotan::webgpu
