// What only some operating systems offer, each with an answer for the others.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

struct stat;

namespace cotan {

/// The cores that this process may keep busy, given its affinity mask and its CPU quota, or 0 if that is not known.
int permitted_cores();

/// The machine's memory and swap, or the process's quota if that is less.
size_t permitted_memory_bytes();

/// Whether this is an Arm processor with the dot product of bytes.
bool has_arm_dot_product();

/// Asks for large pages behind as much of the memory as fills whole ones. They spare page faults and TLB misses.
void prefer_huge_pages(void* address, size_t bytes);

/// Leaves the memory the large pages that it has, but gives it no more: they would bring back what was released.
void avoid_new_huge_pages(void* address, size_t bytes);

/// Gives the system the pages that lie wholly within allocated memory. They hold anything until they are written again.
void release_pages(const void* address, size_t bytes);
/// Gives the system the pages that touch this part of a file's read-only mapping. Reading brings them back.
void release_mapped_pages(const void* address, size_t bytes);
/// Gives the system the free pages that glibc keeps amid its heap, as after many small blocks were freed.
void release_free_heap();

/// In nanoseconds since 1970.
int64_t modification_time(const struct stat& status);

struct MappedPlace {
  std::string path;
  uint64_t inode = 0, offset = 0;
  bool is_shared = false;  ///< Otherwise the process may have written to its own copy of some pages.
};
/// The place in a file that an address is mapped from. Nothing for other memory, or where the system does not say.
std::optional<MappedPlace> mapped_place(const void* address);

/// As `write`, but a closed pipe or a limit on file size only sets `errno`, where it would end the process.
ptrdiff_t write_without_signals(int descriptor, std::span<const std::byte> bytes);

/// Opens for writing a file with no name, of which a kill leaves nothing behind. Gives -1 where there is no such thing.
int open_unnamed_file(const std::string& folder);
/// Gives such a file its name, or else false and `errno`.
bool name_file(int descriptor, const char* path);

/// Swaps what two paths name in one step, or else gives false, as some file systems make it.
bool swap_paths(const char* one, const char* other);

/// Waits until the file is on the disk itself, or else gives false and `errno`.
bool flush_to_disk(int descriptor);

}  // namespace cotan
