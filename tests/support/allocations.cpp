// Replaces `new`, unless a sanitizer has done so and offers a hook instead.
#include "support/allocations.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

namespace {
std::atomic<int64_t> allocations = 0;
}

int64_t cotan::testing::allocation_count() { return allocations; }

#ifdef COTAN_SANITIZED

extern "C" void __sanitizer_malloc_hook(const volatile void*, size_t) {
  allocations.fetch_add(1, std::memory_order_relaxed);
}

/// The WebGPU instance stays open for good, and Mesa's software driver loses a little for each shader.
extern "C" const char* __lsan_default_suppressions() { return "leak:wgpuCreateInstance\nleak:libvulkan_lvp\n"; }

#else

// The library's other forms of `new` all lead to these.
void* operator new(size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(std::max<size_t>(bytes, 1))) return memory;
  throw std::bad_alloc();
}
void* operator new(size_t bytes, std::align_val_t alignment) {
  ++allocations;
  void* memory = nullptr;
  if (posix_memalign(&memory, static_cast<size_t>(alignment), std::max<size_t>(bytes, 1)) != 0) throw std::bad_alloc();
  return memory;
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, size_t, std::align_val_t) noexcept { std::free(memory); }

#endif
