// The driver's own limit counts the tensors in use too, and acts at every wait. So it is lifted, and the pool trims.
#include "backends/cuda/pool.h"

#include <algorithm>

namespace cotan::cuda {
namespace {

constexpr int kKeptBytesAttribute = 4, kReservedBytesAttribute = 5, kUsedBytesAttribute = 7;
constexpr size_t kSpareBytes = 256 << 20;  // so that freeing a model's tensors one by one seldom waits

}  // namespace

Pool::Pool(const Card& card, Stream stream) : stream_(stream) {
  const PoolProperties properties{.card = card.index()};
  check(driver().create_pool(&pool_, &properties), "create a memory pool");
  const uint64_t everything = UINT64_MAX;
  check(driver().set_pool_attribute(pool_, kKeptBytesAttribute, &everything), "create a memory pool");
}

Result Pool::allocate(void** memory, size_t bytes) {
  const Result result = driver().allocate_in_order(memory, bytes, pool_, stream_);
  const std::lock_guard lock(mutex_);
  if (result == Result::Success) used_ += bytes;
  most_used_ = std::max(most_used_, used_);
  return result;
}

void Pool::free(void* memory, size_t bytes) {
  (void)driver().free_in_order(memory, stream_);
  {
    const std::lock_guard lock(mutex_);
    used_ -= bytes;
  }
  trim_if_wasteful();
}

void Pool::allow_idle(size_t bytes) {
  {
    const std::lock_guard lock(mutex_);
    allowed_ = bytes;
  }
  trim_if_wasteful();
}

void Pool::trim_if_wasteful() {
  std::unique_lock lock(mutex_);
  const size_t idle = most_used_ - used_;
  if (idle <= kSpareBytes || idle - kSpareBytes <= allowed_) return;
  lock.unlock();
  (void)trim();
}

Result Pool::trim() {
  {
    const std::lock_guard lock(mutex_);
    most_used_ = used_;
  }
  const Result result = driver().wait_for_stream(stream_);
  return result == Result::Success ? driver().trim_pool(pool_, 0) : result;
}

size_t Pool::idle_bytes() const {
  uint64_t reserved = 0, used = 0;
  check(driver().get_pool_attribute(pool_, kUsedBytesAttribute, &used), "measure its memory");
  check(driver().get_pool_attribute(pool_, kReservedBytesAttribute, &reserved), "measure its memory");
  return std::max(reserved, used) - used;
}

}  // namespace cotan::cuda
