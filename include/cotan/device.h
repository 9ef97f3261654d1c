// Where a graph runs and where a tensor lives.
#pragma once

#include <string>
#include <string_view>

#include "cotan/error.h"

namespace COTAN_PUBLIC cotan {

enum class DeviceKind { Cpu, Reference, Cuda, Gpu, Metal, Mlx, Ane, Auto };

/// A kind of device, and which one of that kind, counted from 0.
struct Device {
  DeviceKind kind = DeviceKind::Auto;
  int index = 0;

  static const Device Cpu;
  static const Device Reference;  ///< A plain, slow interpreter that accumulates in f64: the oracle.
  static const Device Cuda;
  static const Device Gpu;    ///< WebGPU.
  static const Device Metal;  ///< WebGPU, held to Metal.
  static const Device Mlx;
  static const Device Ane;   ///< Core ML.
  static const Device Auto;  ///< The fastest available device.

  constexpr Device with_index(int which) const { return {kind, which}; }
  bool operator==(const Device&) const = default;
};

inline constexpr Device Device::Cpu{DeviceKind::Cpu};
inline constexpr Device Device::Reference{DeviceKind::Reference};
inline constexpr Device Device::Cuda{DeviceKind::Cuda};
inline constexpr Device Device::Gpu{DeviceKind::Gpu};
inline constexpr Device Device::Metal{DeviceKind::Metal};
inline constexpr Device Device::Mlx{DeviceKind::Mlx};
inline constexpr Device Device::Ane{DeviceKind::Ane};
inline constexpr Device Device::Auto{DeviceKind::Auto};

/// "cpu", "cuda:1" and so on.
std::string to_string(Device device);
Device parse_device(std::string_view text);

/// The types that a graph computes in, as against those it is written in.
enum class PrecisionPolicy {
  AlwaysF32,      ///< Types stay as written, and f32 is true f32.
  Tf32,           ///< Matrix units may use their reduced f32 mode.
  AutoMixed,      ///< Matmul, convolution, attention and activations in f16; statistics, losses and weights in f32.
  AutoMixedBf16,  ///< The same with bf16.
  F64,            ///< Every float becomes f64, inputs and outputs too.
};

/// "f32", "tf32", "mixed", "mixed-bf16" or "f64".
std::string to_string(PrecisionPolicy policy);
PrecisionPolicy parse_policy(std::string_view text);

/// The parts of an Apple chip that Core ML may use.
enum class ComputeUnits {
  Auto,  ///< `CpuAndGpu` for an f32 program, and `CpuAndNeuralEngine` for an f16 or mixed one.
  CpuOnly,
  CpuAndGpu,
  CpuAndNeuralEngine,
  All,
};

}  // namespace cotan
