// The states of a stowable tensor, each change under its own lock.
#include "ir/stowage.h"

#include <utility>

#include "ir/host_memory.h"
#include "platform/system.h"

namespace cotan {
namespace {

std::atomic<uint64_t> last_serial = 0;

/// What this thread is consuming, if it may discard that.
thread_local const Stowage* discardable = nullptr;

class Discarding {
 public:
  explicit Discarding(const Stowage* stowage) { discardable = stowage; }
  Discarding(const Discarding&) = delete;
  Discarding& operator=(const Discarding&) = delete;
  ~Discarding() { discardable = nullptr; }
};

}  // namespace

Stowage::Stowage(const Tensor& frozen, Memory memory)
    : data_(frozen.data_),
      bytes_(frozen.byte_count()),
      owner_(frozen.owner_),
      memory_(memory),
      serial_(++last_serial) {}

Stowage::~Stowage() {
  if (is_stowed_) count_host(bytes_);
}

Tensor Stowage::adopt(Tensor frozen, Memory memory) {
  if (frozen.access_ != Tensor::Access::Frozen || frozen.device_ != Device::Cpu || frozen.byte_count() < kLeastBytes)
    return frozen;
  frozen.owner_ = std::make_shared<Stowage>(frozen, memory);
  frozen.access_ = Tensor::Access::Stowable;
  return frozen;
}

std::shared_ptr<Stowage> Stowage::of(const Tensor& tensor) {
  if (tensor.access_ != Tensor::Access::Stowable) return nullptr;
  return std::static_pointer_cast<Stowage>(std::const_pointer_cast<void>(tensor.owner_));
}

uint64_t Stowage::serial(const Tensor& tensor) {
  const std::shared_ptr<Stowage> self = of(tensor);
  return self && self->bytes_ == tensor.byte_count() ? self->serial_ : 0;
}

void Stowage::pin(const Tensor& stowable) {
  Stowage& self = *static_cast<Stowage*>(const_cast<void*>(stowable.owner_.get()));
  if (self.is_pinned_) return;
  const std::lock_guard lock(self.mutex_);
  self.recover();
  self.is_pinned_ = true;
  self.settle();
}

void Stowage::unpin(const Tensor& tensor) {
  const std::shared_ptr<Stowage> self = of(tensor);
  if (!self) return;
  const std::lock_guard lock(self->mutex_);
  self->is_pinned_ = false;
}

Tensor Stowage::lease(const Tensor& tensor) {
  const std::shared_ptr<Stowage> self = of(tensor);
  if (!self) return tensor;
  {
    const std::lock_guard lock(self->mutex_);
    // Whoever reads a part tends to read the next, and must not have the whole recovered for each.
    const bool pins = self->is_stowed_ && tensor.byte_count() < self->bytes_;
    self->recover();
    if (pins) self->is_pinned_ = true;
    ++self->leases_;
  }
  const auto end = [self](const void*) {
    const std::lock_guard lock(self->mutex_);
    --self->leases_;
    self->settle();
  };
  return Tensor::wrap(static_cast<const void*>(tensor.data_), tensor.type(), {self.get(), end});
}

Stowage::Claim Stowage::add_backing(const Tensor& tensor, Backing backing, const std::function<void(Stowage&)>& fill) {
  const std::shared_ptr<Stowage> self = of(tensor);
  std::list<Kept> added{{std::move(backing)}};  // allocated first: once `fill` has run, nothing may lose the backing
  const auto kept = added.begin();
  {
    const std::lock_guard lock(self->mutex_);
    if (fill) fill(*self);
    self->backings_.splice(self->backings_.end(), added);
    self->settle();
  }
  const auto end = [self, kept](const void*) {
    const std::lock_guard lock(self->mutex_);
    kept->is_claimed = false;
    self->settle();
  };
  return {self.get(), end};
}

Stowage::Claim Stowage::stow(const Tensor& tensor, Backing backing) {
  return serial(tensor) ? add_backing(tensor, std::move(backing), nullptr) : nullptr;
}

Stowage::Claim Stowage::consume(const Tensor& tensor, Backing backing, const std::function<void(const Tensor&)>& make) {
  return add_backing(tensor, std::move(backing), [&](Stowage& self) {
    self.recover();
    const Discarding discarding(self.is_read() ? nullptr : &self);
    make(Tensor::wrap(static_cast<const void*>(tensor.data_), tensor.type()));
  });
}

bool Stowage::may_discard(const void* data) { return discardable && discardable->data_ == data; }

void Stowage::discard(const void* data, size_t bytes) {
  discardable->memory_ == Memory::Mapped ? release_mapped_pages(data, bytes) : release_pages(data, bytes);
}

std::vector<Tensor> Stowage::find_backing(const Tensor& tensor, const std::string& origin) {
  const std::shared_ptr<Stowage> self = of(tensor);
  if (!self) return {};
  const std::lock_guard lock(self->mutex_);
  for (const Kept& kept : self->backings_) {
    if (kept.backing.origin == origin) return kept.backing.tensors;
  }
  return {};
}

void Stowage::drop_if_mapped(const Tensor& tensor) {
  const std::shared_ptr<Stowage> self = of(tensor);
  if (!self || self->memory_ != Memory::Mapped) return;
  const std::lock_guard lock(self->mutex_);
  if (!self->is_read()) release_mapped_pages(tensor.data_, tensor.byte_count());
}

void Stowage::recover() {
  if (!is_stowed_) return;
  if (!has_room_for(bytes_)) fail_for_memory("unpacking a weight", bytes_);
  backings_.front().backing.recover(data_);
  count_host(bytes_);
  is_stowed_ = false;
}

/// Forgets the backings that are not needed, and gives back the pages if it can.
void Stowage::settle() {
  const size_t needed = is_pinned_ || memory_ == Memory::Mapped ? 0 : 1;
  for (auto kept = backings_.begin(); kept != backings_.end() && backings_.size() > needed;)
    kept = kept->is_claimed ? std::next(kept) : backings_.erase(kept);
  if (needed == 0 || is_stowed_ || is_read() || backings_.empty()) return;
  release_pages(data_, bytes_);
  uncount_host(bytes_);
  is_stowed_ = true;
}

}  // namespace cotan
