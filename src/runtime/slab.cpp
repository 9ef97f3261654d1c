// One block of untouched memory, handed out from its start.
#include "runtime/slab.h"

#include <new>

#include "backends/cpu/thread_pool.h"
#include "ir/host_memory.h"
#include "ir/stowage.h"
#include "platform/system.h"

namespace cotan {
namespace {

constexpr size_t kAlignment = 64;  // as for any tensor
// A smaller tensor has too few whole pages to give back.
constexpr size_t kLeastTensorBytes = 64 << 10;
// A smaller block would fill only a few large pages, of which the last touched may be mostly waste.
constexpr size_t kLeastBlockBytes = 16 << 20;
constexpr int64_t kLargePageBytes = 2 << 20;

size_t room_for(const TensorType& type) {
  const size_t bytes = type.byte_count();
  return bytes < kLeastTensorBytes ? 0 : (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

}  // namespace

Slab::Slab(std::span<const TensorType> types) {
  size_t bytes = 0;
  for (const TensorType& type : types)
    if (__builtin_add_overflow(bytes, room_for(type), &bytes)) return;
  if (bytes < kLeastBlockBytes || bytes > permitted_memory_bytes()) return;
  void* const block = ::operator new(bytes, std::align_val_t{kAlignment}, std::nothrow);
  if (!block) return;
  block_ = {block, [](void* data) { ::operator delete(data, std::align_val_t{kAlignment}); }};
  prefer_huge_pages(block, bytes);
  next_ = present_ = static_cast<char*>(block);
  end_ = next_ + bytes;
}

Tensor Slab::take(const TensorType& type) {
  const size_t room = room_for(type), bytes = type.byte_count();
  if (room == 0 || room > static_cast<size_t>(end_ - next_) || !has_room_for(bytes))
    return Tensor::empty(type.shape, type.dtype);
  void* const data = next_;
  next_ += room;
  count_host(bytes);
  const auto give_back = [block = block_, bytes](void* dead) {
    avoid_new_huge_pages(dead, bytes);
    release_pages(dead, bytes);
    uncount_host(bytes);
  };
  return Tensor::wrap(data, type, std::shared_ptr<void>(data, give_back));
}

std::vector<Tensor> Slab::take_present(std::span<const TensorType> types, int threads) {
  char* const first = std::max(next_, present_);
  std::vector<Tensor> tensors;
  for (const TensorType& type : types) tensors.push_back(take(type));
  if (first >= next_) return tensors;
  // It goes a little further, so that the threads have equal shares.
  const int64_t pages = std::min(cpu::round_up(ceil_div(next_ - first, kLargePageBytes), threads),
                                 ceil_div(end_ - first, kLargePageBytes));
  cpu::parallel_for(threads, pages, [&](int64_t page, int) { first[page * kLargePageBytes] = 0; });
  present_ = first + std::min(pages * kLargePageBytes, end_ - first);
  return tensors;
}

Tensor Slab::frozen(Tensor taken) {
  const auto owner = std::make_shared<const Tensor>(std::move(taken));
  return Stowage::adopt(Tensor::wrap(owner->raw(), owner->type(), owner));
}

void Slab::keep_holes() { avoid_new_huge_pages(block_.get(), end_ - static_cast<char*>(block_.get())); }

}  // namespace cotan
