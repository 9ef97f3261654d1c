// Memory on an adapter, and the ways in and out of it.
#include "backends/webgpu/queue.h"

#include <cstdlib>
#include <cstring>
#include <utility>

#include "ir/fail.h"
#include "ir/format.h"

namespace cotan::webgpu {
namespace {

constexpr size_t kWord = 4;
constexpr size_t kMostSpareBytes = 256 << 20;    // of freed buffers, which the next run's outputs are likely to fit
constexpr size_t kMostDownloadBytes = 32 << 20;  // larger tensors are read in pieces
constexpr uint64_t kStorageUsage = wgpu::kStorage | wgpu::kCopyFrom | wgpu::kCopyTo;

std::atomic<uintptr_t> next_address = uintptr_t{1} << 55;  // far from any that the host has
std::atomic<Queue*> stand_in = nullptr;                    // see ScopedAbilities

struct OpenQueues {
  std::mutex mutex;
  std::map<std::pair<DeviceKind, int>, Queue*> by_device;
};
OpenQueues& open_queues() {
  static auto& queues = *new OpenQueues;
  return queues;
}

/// A driver that is unloaded in the middle of its work may crash.
void finish_before_exit() {
  const std::lock_guard lock(open_queues().mutex);
  for (const auto& [device, queue] : open_queues().by_device) {
    try {
      const auto turn = queue->take_turn();
      queue->gpu().wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a lost device has no work
    }
  }
  wgpu::stop_releasing();
}

/// The whole words that a range lies in.
Range words_of(const Range& range) {
  const uint64_t skipped = range.offset % kWord;
  return {range.buffer, range.offset - skipped, aligned(skipped + range.bytes, kWord)};
}

}  // namespace

Queue& Queue::of(Device device) {
  if (Queue* queue = stand_in; queue && device == Device::Gpu) return *queue;
  const std::lock_guard lock(open_queues().mutex);
  auto& queues = open_queues().by_device;
  const std::pair key(device.kind, device.index);
  if (const auto found = queues.find(key); found != queues.end()) return *found->second;
  const Adapter& adapter = adapters(device.kind).at(device.index);
  return *queues.emplace(key, new Queue(adapter, adapter.abilities)).first->second;
}

Queue::Queue(const Adapter& adapter, const Abilities& abilities) : gpu_(adapter, abilities) {
  [[maybe_unused]] static const int registered = std::atexit(finish_before_exit);
}

Owned<wgpu::Buffer> Queue::make_storage(size_t bytes) {
  std::unique_lock lock(memory_mutex_);
  if (auto spare = spare_.extract(bytes)) {
    spare_bytes_ -= bytes;
    return std::move(spare.mapped());
  }
  try {
    return gpu_.make_buffer(bytes, kStorageUsage);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::OutOfMemory || spare_.empty()) throw;
  }
  spare_.clear();
  spare_bytes_ = 0;
  return gpu_.make_buffer(bytes, kStorageUsage);
}

Tensor Queue::allocate(const TensorType& type) {
  const size_t bytes = aligned(std::max<size_t>(type.byte_count(), 1));
  Allocation allocation{make_storage(bytes), type.byte_count()};
  const uintptr_t address = next_address.fetch_add(bytes);
  {
    const std::lock_guard lock(memory_mutex_);
    allocations_.emplace(address, std::move(allocation));
  }
  const std::shared_ptr<void> owner(reinterpret_cast<void*>(address), [this, address](void*) { release(address); });
  return Tensor::wrap(owner.get(), type, owner, gpu_.device());
}

void Queue::release(uintptr_t address) {
  std::unique_lock lock(memory_mutex_);
  const Allocation allocation = std::move(allocations_.extract(address).mapped());
  if (const size_t bytes = aligned(std::max<size_t>(allocation.bytes, 1)); bytes <= kMostSpareBytes) {
    if (spare_bytes_ + bytes > kMostSpareBytes) spare_.clear(), spare_bytes_ = 0;
    spare_.emplace(bytes, allocation.buffer);
    spare_bytes_ += bytes;
  }
  lock.unlock();
  faults_.forget(reinterpret_cast<void*>(address), allocation.bytes);
}

std::pair<Queue::Allocation, size_t> Queue::find(const Tensor& tensor) const {
  const auto address = reinterpret_cast<uintptr_t>(tensor.raw());
  const std::lock_guard lock(memory_mutex_);
  auto found = allocations_.upper_bound(address);
  found = found == allocations_.begin() ? allocations_.end() : std::prev(found);
  const bool is_ours =
      found != allocations_.end() && address - found->first + tensor.byte_count() <= found->second.bytes;
  require(is_ours, "a tensor on {} must come from cotan: memory there cannot be wrapped", gpu_.device());
  return {found->second, address - found->first};
}

Range Queue::locate(const Tensor& tensor) const {
  const auto [allocation, offset] = find(tensor);
  return {allocation.buffer.get(), offset, tensor.byte_count()};
}

bool Queue::has_own_words(const Tensor& tensor) const {
  if (tensor.device() == Device::Cpu) return false;
  if (tensor.byte_count() == 0) return true;
  const auto [allocation, offset] = find(tensor);
  const size_t end = offset + tensor.byte_count();
  return offset % kWord == 0 && (end % kWord == 0 || end == allocation.bytes);
}

void Queue::put(const Owned<wgpu::Encoder>& encoder, const Tensor& from, const Range& to) {
  if (from.device() == Device::Cpu) return gpu_.write(to, from.raw());
  const Range source = locate(from);
  if (source.offset % kWord != 0 || source.buffer == to.buffer) return copy_through_host(from, to);
  wgpu::api().copy(encoder.get(), source.buffer, source.offset, to.buffer, to.offset, aligned(to.bytes, kWord));
}

void Queue::copy_through_host(const Tensor& from, const Range& to) {
  const Range words = words_of(to);
  std::vector<char> bytes(words.bytes);
  if (words.bytes != to.bytes) read(words, bytes.data());
  char* const place = bytes.data() + (to.offset - words.offset);
  if (from.device() == Device::Cpu) {
    std::memcpy(place, from.raw(), to.bytes);
  } else {
    read(locate(from), place);
  }
  gpu_.write(words, bytes.data());
}

void Queue::read(const Range& from, void* to) {
  const size_t most = std::min<size_t>(kMostDownloadBytes, gpu_.abilities().buffer_bytes / 2);
  for (size_t done = 0; done < from.bytes; done += most) {
    const Range piece{from.buffer, from.offset + done, std::min<size_t>(most, from.bytes - done)};
    const Range words = words_of(piece);
    // It is given back only if all goes well, since an error may leave it mapped.
    std::optional<Download> download = std::exchange(download_, std::nullopt);
    if (!download || download->capacity() < words.bytes) download.emplace(gpu_, aligned(words.bytes));
    const Owned<wgpu::Encoder> encoder = gpu_.begin();
    download->fetch(encoder, words);
    gpu_.submit(encoder);
    download->request();
    gpu_.wait();
    download->take(piece.offset - words.offset, static_cast<char*>(to) + done, piece.bytes);
    download_ = std::move(download);
  }
}

void Queue::copy(const Tensor& from, const Tensor& to) {
  const auto turn = take_turn();
  if (to.device() == Device::Cpu) {
    from.byte_count() > 0 ? read(locate(from), to.mutable_raw()) : gpu_.wait();
    return faults_.throw_for(from);
  }
  if (to.byte_count() == 0) return;
  const Owned<wgpu::Encoder> encoder = gpu_.begin();
  has_own_words(to) ? put(encoder, from, locate(to)) : copy_through_host(from, locate(to));
  gpu_.submit(encoder);
  faults_.pass_on({&from, 1}, {&to, 1});
}

Owned<wgpu::Buffer> Queue::arena_page(size_t index, size_t bytes) {
  Page& page = pages_[index];
  Owned<wgpu::Buffer> buffer = page.buffer.lock();
  if (buffer && page.bytes >= bytes) return buffer;
  // Growing by half at least bounds what the smaller ones add up to.
  if (buffer)
    bytes = std::max(bytes, std::min<size_t>(page.bytes / 2 * 3, gpu_.abilities().buffer_bytes) & -kAlignment);
  buffer = make_storage(bytes);
  page = {buffer, bytes};
  return buffer;
}

ScopedAbilities::ScopedAbilities(Abilities abilities) {
  const Adapter& adapter = adapters(DeviceKind::Gpu).front();
  require(adapter.status.available, "device gpu is not available: {}", adapter.status.detail);
  abilities.is_emulated = adapter.abilities.is_emulated;
  abilities.has_int64 &= adapter.abilities.has_int64;
  abilities.has_f16 &= adapter.abilities.has_f16;
  auto* const queue = new Queue(adapter, abilities);
  const std::lock_guard lock(open_queues().mutex);
  auto& queues = open_queues().by_device;
  stand_in = queues[{DeviceKind::Auto, queues.size()}] = queue;  // under a key that no device has
}

ScopedAbilities::~ScopedAbilities() { stand_in = nullptr; }

Abilities abilities_of(Device device) {
  if (Queue* queue = stand_in; queue && device == Device::Gpu) return queue->gpu().abilities();
  const Adapter& adapter = adapters(device.kind).at(device.index);
  return adapter.status.available ? adapter.abilities : Abilities();
}

}  // namespace cotan::webgpu
