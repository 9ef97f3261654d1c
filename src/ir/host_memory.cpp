// One count of bytes for the whole process.
#include "ir/host_memory.h"

#include <atomic>
#include <new>

#include "ir/fail.h"
#include "platform/system.h"

namespace cotan {
namespace {

constexpr std::align_val_t kAlignment{64};  // a cache line, and the widest vector

std::atomic<size_t> held = 0;

std::atomic<size_t>& limit() {
  static std::atomic<size_t> bytes = permitted_memory_bytes();
  return bytes;
}

}  // namespace

bool has_room_for(size_t bytes) { return bytes <= limit() && held <= limit() - bytes; }

void* allocate_host(size_t bytes) {
  void* data = has_room_for(bytes) ? ::operator new(bytes, kAlignment, std::nothrow) : nullptr;
  if (!data) return nullptr;
  held += bytes;
  prefer_huge_pages(data, bytes);
  return data;
}

void free_host(void* data, size_t bytes) {
  held -= bytes;
  ::operator delete(data, kAlignment);
}

void fail_for_memory(const std::string& what, size_t bytes) {
  fail(ErrorKind::OutOfMemory, "out of memory: {} needs {} bytes, and cotan already holds {} of the machine's {}", what,
       bytes, held.load(), limit().load());
}

size_t exchange_memory_limit(size_t bytes) { return limit().exchange(bytes); }

}  // namespace cotan
