// One block of untouched memory, handed out from its start.
#include "runtime/slab.h"

#include <new>

#include "ir/host_memory.h"
#include "platform/system.h"

namespace cotan {
namespace {

constexpr size_t kAlignment = 64;  // as for any tensor
// A smaller tensor has too few whole pages to give back.
constexpr size_t kLeastTensorBytes = 64 << 10;
// A smaller block would fill only a few large pages, of which the last touched may be mostly waste.
constexpr size_t kLeastBlockBytes = 16 << 20;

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
  next_ = static_cast<char*>(block);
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

}  // namespace cotan
