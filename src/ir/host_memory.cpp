// One count of bytes for the whole process.
#include "ir/host_memory.h"

#include <atomic>
#include <bit>
#include <cstdint>
#include <new>

#include "ir/fail.h"
#include "platform/system.h"

namespace cotan {
namespace {

constexpr size_t kAlignment = 64;  // a cache line, and the widest vector
constexpr size_t kLargeBytes = 16 << 10;

std::atomic<size_t> held = 0;

std::atomic<size_t>& limit() {
  static std::atomic<size_t> bytes = permitted_memory_bytes();
  return bytes;
}

/// Shapes and scalars are most of all tensors, and the allocator is several times quicker at its own alignment.
std::align_val_t alignment_for(size_t bytes) {
  return std::align_val_t{bytes < kAlignment ? alignof(std::max_align_t) : kAlignment};
}

/// A block that grows a little with each call must fit the hole that it left, or the heap grows with the square. So
/// large blocks come in four sizes for each doubling, whose excess is never touched. They are also aligned by hand,
/// since glibc needs a larger hole for an aligned block than the block leaves. The byte before the data says how far it
/// moved.
void* allocate_large(size_t bytes) {
  const size_t step = std::bit_floor(bytes) / 4;
  auto* block = static_cast<uint8_t*>(::operator new((bytes + step - 1) / step * step + kAlignment, std::nothrow));
  if (!block) return nullptr;
  const auto shift = static_cast<uint8_t>(kAlignment - reinterpret_cast<uintptr_t>(block) % kAlignment);
  block[shift - 1] = shift;
  return block + shift;
}

void free_large(void* data) {
  auto* start = static_cast<uint8_t*>(data);
  ::operator delete(start - start[-1]);
}

}  // namespace

bool has_room_for(size_t bytes) { return bytes <= limit() && held <= limit() - bytes; }

void* allocate_host(size_t bytes) {
  if (!has_room_for(bytes)) return nullptr;
  void* data = bytes >= kLargeBytes ? allocate_large(bytes) : ::operator new(bytes, alignment_for(bytes), std::nothrow);
  if (!data) return nullptr;
  held += bytes;
  prefer_huge_pages(data, bytes);
  return data;
}

void free_host(void* data, size_t bytes) {
  held -= bytes;
  bytes >= kLargeBytes ? free_large(data) : ::operator delete(data, alignment_for(bytes));
}

void uncount_host(size_t bytes) { held -= bytes; }
void count_host(size_t bytes) { held += bytes; }

void fail_for_memory(const std::string& what, size_t bytes) {
  fail(ErrorKind::OutOfMemory, "out of memory: {} needs {} bytes, and cotan already holds {} of the machine's {}", what,
       bytes, held.load(), limit().load());
}

size_t exchange_memory_limit(size_t bytes) { return limit().exchange(bytes); }
size_t held_host_bytes() { return held; }

}  // namespace cotan
