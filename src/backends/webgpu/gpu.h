// An open adapter: its objects, its errors, and the work that is sent to it.
//
// wgpu-native ends the process if a submission fails, but reports every earlier error. So all is checked before that.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <span>

#include "backends/webgpu/adapters.h"

namespace cotan::webgpu {

using wgpu::Owned;

/// Some bytes of a buffer.
struct Range {
  wgpu::Buffer buffer = nullptr;
  uint64_t offset = 0, bytes = 0;
};

struct Pipeline {
  Owned<wgpu::Pipeline> handle;
  Owned<wgpu::Layout> layout;
};

/// It stays open for good. Making objects is thread-safe; `write`, `submit` and `wait` need the queue's turn.
class Gpu {
 public:
  /// The adapter must have these abilities, and nothing more will be allowed.
  Gpu(const Adapter& adapter, const Abilities& abilities);

  Device device() const { return device_; }
  const Abilities& abilities() const { return abilities_; }
  wgpu::Device handle() const { return handle_; }
  /// Throws if the device is lost, or if this thread's calls have failed since it last asked.
  void check() const;

  Owned<wgpu::Buffer> make_buffer(size_t bytes, uint64_t usage) const;
  /// Each source has an entry point `main`. Those that are new are compiled side by side.
  std::vector<const Pipeline*> compile(std::span<const std::string_view> sources);
  Owned<wgpu::BindGroup> bind(const Pipeline& pipeline, std::span<const Range> ranges) const;

  Owned<wgpu::Encoder> begin() const;
  /// Takes effect before the next submission. The range starts at a word, and the rest of its last word is lost.
  void write(const Range& range, const void* data) const;
  /// Waits if the host is too far ahead.
  void submit(const Owned<wgpu::Encoder>& encoder);
  void wait();
  uint64_t submissions() const { return submissions_; }
  double tick_seconds() const;

 private:
  Pipeline compile_one(std::string_view source) const;

  Device device_;
  Abilities abilities_;
  wgpu::Device handle_ = nullptr;
  wgpu::Queue queue_ = nullptr;
  mutable std::atomic<bool> is_lost_ = false;
  std::deque<uint64_t> in_flight_;
  uint64_t submissions_ = 0;

  std::mutex pipelines_mutex_;
  std::map<std::string, Pipeline, std::less<>> pipelines_;
};

/// A buffer through which the host reads.
class Download {
 public:
  Download(const Gpu& gpu, size_t bytes);

  size_t capacity() const { return capacity_; }
  /// Adds the copy to the work. The range is of whole words.
  void fetch(const Owned<wgpu::Encoder>& encoder, const Range& range);
  /// Call once that work is submitted.
  void request();
  /// Becomes true in a later `wait` or `submit`.
  bool has_ended() const { return *status_ != 0; }
  /// Copies some of what was fetched, or throws if it did not arrive. The buffer can then be used again.
  void take(size_t offset, void* to, size_t bytes);

 private:
  const Gpu* gpu_;
  Owned<wgpu::Buffer> buffer_;
  size_t capacity_, fetched_ = 0;
  std::shared_ptr<std::atomic<uint32_t>> status_;
};

}  // namespace cotan::webgpu
