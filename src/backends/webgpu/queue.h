// Tensors on an adapter, and the order of all work on it. The host waits only to read.
//
// WebGPU shows no addresses, but a tensor needs one, which `rows` can add to. So each buffer is given a range of
// made-up addresses that is never used again.
#pragma once

#include "backends/webgpu/gpu.h"
#include "codegen/faults.h"

namespace cotan::webgpu {

/// Thread-safe, but for the functions that need the turn.
class Queue {
 public:
  /// Opens the adapter the first time.
  static Queue& of(Device device);

  Gpu& gpu() { return gpu_; }
  Tensor allocate(const TensorType& type);
  void copy(const Tensor& from, const Tensor& to);
  /// Of a tensor that is not empty.
  Range locate(const Tensor& tensor) const;
  /// Whether the tensor is on the device, and shares no word with another. WebGPU copies only whole words.
  bool has_own_words(const Tensor& tensor) const;

  [[nodiscard]] std::unique_lock<std::mutex> take_turn() { return std::unique_lock(turn_); }

  // These need the turn.

  /// Adds a copy to the work, from the host or the device, to a range that has its own words.
  void put(const Owned<wgpu::Encoder>& encoder, const Tensor& from, const Range& to);
  /// Waits for all work.
  void read(const Range& from, void* to);
  /// Runs never overlap, so all of them share these buffers as their arena. One that was too small lasts while it is
  /// held.
  Owned<wgpu::Buffer> arena_page(size_t index, size_t bytes);
  FaultLog& faults() { return faults_; }

 private:
  friend class ScopedAbilities;
  Queue(const Adapter& adapter, const Abilities& abilities);

  struct Allocation {
    Owned<wgpu::Buffer> buffer;
    size_t bytes;  ///< Of its tensor.
  };
  struct Page {
    std::weak_ptr<wgpu::OpaqueBuffer> buffer;
    size_t bytes = 0;
  };

  Owned<wgpu::Buffer> make_storage(size_t bytes);
  void release(uintptr_t address);
  /// The allocation that has the tensor, and the offset in it.
  std::pair<Allocation, size_t> find(const Tensor& tensor) const;
  void copy_through_host(const Tensor& from, const Range& to);

  Gpu gpu_;
  FaultLog faults_;

  std::mutex turn_;
  std::optional<Download> download_;
  std::map<size_t, Page> pages_;

  mutable std::mutex memory_mutex_;
  std::map<uintptr_t, Allocation> allocations_;
  std::multimap<size_t, Owned<wgpu::Buffer>> spare_;  // by size
  size_t spare_bytes_ = 0;
};

/// For tests: while this lasts, `Device::Gpu` is the same adapter opened anew, with no more than these abilities.
class ScopedAbilities {
 public:
  explicit ScopedAbilities(Abilities abilities);
  ScopedAbilities(const ScopedAbilities&) = delete;
  ScopedAbilities& operator=(const ScopedAbilities&) = delete;
  ~ScopedAbilities();
};

/// Those of the adapter, without opening it. If there is none, the defaults.
Abilities abilities_of(Device device);

}  // namespace cotan::webgpu
