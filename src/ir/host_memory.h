// The host's memory for tensors and arenas, counted against what the machine has. Linux grants more than that, and
// then kills the process that uses it.
#pragma once

#include <cstddef>
#include <string>

namespace cotan {

/// Aligned to a cache line. Null if it does not fit beside all that is held.
void* allocate_host(size_t bytes);
void free_host(void* data, size_t bytes);

/// For part of a block whose pages have been given back. It must be counted again before the block is freed.
void uncount_host(size_t bytes);
void count_host(size_t bytes);

/// Whether so much would fit now.
bool has_room_for(size_t bytes);
/// Throws `ErrorKind::OutOfMemory`, with both sizes.
[[noreturn]] void fail_for_memory(const std::string& what, size_t bytes);

/// For tests and fuzzers: sets what the machine is taken to have, and gives what that was.
size_t exchange_memory_limit(size_t bytes);
/// For tests.
size_t held_host_bytes();

}  // namespace cotan
