// With topology.cpp, the library's only calls that are not POSIX.
#include "platform/system.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cinttypes>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <memory>
#include <thread>

#include "platform/free_memory.h"
#include "platform/mapped_pages.h"

#if defined(__linux__)
#include <sched.h>
#include <sys/auxv.h>
#include <sys/sysinfo.h>
#endif
#if defined(__GLIBC__)
#include <malloc.h>
#endif

namespace cotan {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

size_t in_huge_pages(size_t bytes) { return (bytes + kHugePage - 1) / kHugePage * kHugePage; }

size_t page_bytes() {
  static const size_t bytes = sysconf(_SC_PAGESIZE);
  return bytes;
}

/// The pages of that size that lie wholly within the memory.
std::span<char> pages_within(const void* address, size_t bytes, size_t page) {
  void* first = const_cast<void*>(address);
  if (!std::align(page, page, first, bytes)) return {};
  return {static_cast<char*>(first), bytes / page * page};
}

void advise(std::span<char> pages, int advice) {
  if (!pages.empty()) madvise(pages.data(), pages.size(), advice);
}

}  // namespace

#if defined(__linux__)

namespace {

/// The number that a file opens with, or 0.
double read_number(const std::string& path) {
  double number = 0;
  std::ifstream(path) >> number;
  return number;
}

/// The cores' worth of time that one cgroup's folder allows, in version 2's files or version 1's.
double core_quota(const std::string& folder) {
  double quota = 0, period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    quota = read_number(folder + "/cpu.cfs_quota_us");
    period = read_number(folder + "/cpu.cfs_period_us");
  }
  return quota > 0 && period > 0 ? quota / period : INFINITY;
}

/// The same for bytes of memory.
double memory_quota(const std::string& folder) {
  const double bytes = std::max(read_number(folder + "/memory.max"), read_number(folder + "/memory.limit_in_bytes"));
  return bytes > 0 ? bytes : INFINITY;
}

/// The number after `key` in a file that has one on each line, or `otherwise`.
double read_entry(const std::string& path, const std::string& key, double otherwise) {
  std::ifstream file(path);
  for (std::string name, rest; file >> name && std::getline(file, rest);) {
    if (name == key) return std::strtod(rest.c_str(), nullptr);
  }
  return otherwise;
}

/// What is left of that quota. The cache of files counts as used, but gives way.
double unused_memory_quota(const std::string& folder) {
  const double quota = memory_quota(folder);
  if (std::isinf(quota)) return quota;
  const double used = std::max(read_number(folder + "/memory.current"), read_number(folder + "/memory.usage_in_bytes"));
  double cache = 0;
  for (const std::string list : {"active_file", "inactive_file"}) {
    // Version 1 counts the groups below this one only under the longer name.
    cache += read_entry(folder + "/memory.stat", "total_" + list, read_entry(folder + "/memory.stat", list, 0));
  }
  return std::clamp(quota - used + cache, 0.0, quota);
}

/// The tightest quota among this process's cgroups and their ancestors.
double process_quota(const std::string& controller, double (*quota_of)(const std::string& folder)) {
  double quota = INFINITY;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    const std::string root = controllers.empty() ? "/sys/fs/cgroup" : "/sys/fs/cgroup/" + controller;
    for (size_t end = path.size(); end != std::string::npos; end = path.rfind('/')) {
      path.resize(end);
      quota = std::min(quota, quota_of(root + path));
    }
  }
  return quota;
}

}  // namespace

int permitted_cores() {
  cpu_set_t allowed;
  const bool known = sched_getaffinity(getpid(), sizeof allowed, &allowed) == 0;
  const double cores = known ? CPU_COUNT(&allowed) : std::thread::hardware_concurrency();
  return static_cast<int>(std::min(cores, std::ceil(process_quota("cpu", core_quota))));
}

size_t permitted_memory_bytes() {
  struct sysinfo machine{};
  if (sysinfo(&machine) != 0) return SIZE_MAX;
  const double bytes = static_cast<double>(machine.totalram + machine.totalswap) * machine.mem_unit;
  return static_cast<size_t>(std::min(bytes, process_quota("memory", memory_quota)));
}

FreeMemory free_host_memory() {
  const auto bytes_of = [](const char* key, double otherwise) {
    return read_entry("/proc/meminfo", key, otherwise) * 1024;
  };
  const double bytes = std::min(bytes_of("MemAvailable:", INFINITY), process_quota("memory", unused_memory_quota));
  return {.bytes = std::isinf(bytes) ? permitted_memory_bytes() : static_cast<size_t>(bytes),
          .swap_bytes = static_cast<size_t>(bytes_of("SwapFree:", 0))};
}

bool has_arm_dot_product() {
#if defined(__aarch64__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

void prefer_huge_pages(void* address, size_t bytes) { advise(pages_within(address, bytes, kHugePage), MADV_HUGEPAGE); }

void avoid_new_huge_pages(void* address, size_t bytes) {
  advise(pages_within(address, bytes, kHugePage), MADV_NOHUGEPAGE);
}

void release_pages(const void* address, size_t bytes) {
  const std::span<char> pages = pages_within(address, bytes, page_bytes());
  if (pages.empty()) return;
  // A huge page that is unmapped in part stays allocated whole until memory runs short. MADV_FREE splits it at once.
  advise(pages.first(page_bytes()), MADV_FREE);
  advise(pages.last(page_bytes()), MADV_FREE);
  advise(pages, MADV_DONTNEED);
}

std::optional<MappedPlace> mapped_place(const void* address) {
  const auto wanted = reinterpret_cast<uint64_t>(address);
  std::ifstream regions("/proc/self/maps");
  for (std::string line; std::getline(regions, line);) {
    uint64_t begin = 0, end = 0, offset = 0, inode = 0;
    char sharing = 0;
    int path_at = 0;
    // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): the kernel wrote these numbers
    std::sscanf(line.c_str(), "%" SCNx64 "-%" SCNx64 " %*3c%c %" SCNx64 " %*s %" SCNu64 " %n", &begin, &end, &sharing,
                &offset, &inode, &path_at);
    if (wanted >= end) continue;
    if (wanted < begin || inode == 0) break;
    return MappedPlace{line.substr(path_at), inode, offset + wanted - begin, sharing == 's'};
  }
  return std::nullopt;
}

int open_unnamed_file(const std::string& folder) {
  return access("/proc/self/fd", F_OK) == 0 ? open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666) : -1;
}

bool name_file(int descriptor, const char* path) {
  const std::string link = "/proc/self/fd/" + std::to_string(descriptor);
  return linkat(AT_FDCWD, link.c_str(), AT_FDCWD, path, AT_SYMLINK_FOLLOW) == 0;
}

#else

int permitted_cores() { return static_cast<int>(std::thread::hardware_concurrency()); }

size_t permitted_memory_bytes() { return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE); }

/// macOS makes swap as it needs it.
FreeMemory free_host_memory() { return {.bytes = permitted_memory_bytes(), .swap_bytes = permitted_memory_bytes()}; }

bool has_arm_dot_product() {
#if defined(__ARM_FEATURE_DOTPROD)  // as on every Mac with an Arm processor
  return true;
#else
  return false;
#endif
}

void prefer_huge_pages(void* /*address*/, size_t /*bytes*/) {}
void avoid_new_huge_pages(void* /*address*/, size_t /*bytes*/) {}

void release_pages(const void* address, size_t bytes) { advise(pages_within(address, bytes, page_bytes()), MADV_FREE); }

std::optional<MappedPlace> mapped_place(const void* /*address*/) { return std::nullopt; }

int open_unnamed_file(const std::string& /*folder*/) { return -1; }

bool name_file(int /*descriptor*/, const char* /*path*/) {
  errno = ENOTSUP;
  return false;
}

#endif

void release_free_heap() {
#if defined(__GLIBC__)
  malloc_trim(0);
#endif
}

void* map_pages(int descriptor, size_t bytes) {
  const size_t room = in_huge_pages(bytes);
  auto* const reserved = static_cast<char*>(mmap(nullptr, room + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0));
  if (reserved == MAP_FAILED) return nullptr;
  char* const start = pages_within(reserved, room + kHugePage, kHugePage).data();
  if (start > reserved) munmap(reserved, start - reserved);
  munmap(start + room, reserved + kHugePage - start);
  if (mmap(start, bytes, PROT_READ, MAP_PRIVATE | MAP_FIXED, descriptor, 0) != MAP_FAILED) return start;
  unmap_pages(start, bytes);
  return nullptr;
}

void unmap_pages(void* start, size_t bytes) { munmap(start, in_huge_pages(bytes)); }

void release_mapped_pages(const void* address, size_t bytes) {
  if (bytes == 0) return;
  const size_t before = reinterpret_cast<uintptr_t>(address) % kHugePage;
  advise({static_cast<char*>(const_cast<void*>(address)) - before, in_huge_pages(before + bytes)}, MADV_DONTNEED);
}

int64_t modification_time(const struct stat& status) {
#if defined(__APPLE__)
  const timespec& time = status.st_mtimespec;
#else
  const timespec& time = status.st_mtim;
#endif
  return static_cast<int64_t>(time.tv_sec * uint64_t{1'000'000'000} + time.tv_nsec);
}

ptrdiff_t write_without_signals(int descriptor, std::span<const std::byte> bytes) {
  sigset_t held, usual, pending;
  sigemptyset(&held);
  sigaddset(&held, SIGPIPE);
  sigaddset(&held, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &held, &usual);
  const ssize_t count = write(descriptor, bytes.data(), bytes.size());
  const int cause = errno;
  sigpending(&pending);
  if (int signal = 0; sigismember(&pending, SIGPIPE) || sigismember(&pending, SIGXFSZ)) sigwait(&held, &signal);
  pthread_sigmask(SIG_SETMASK, &usual, nullptr);
  errno = cause;
  return count;
}

bool flush_to_disk(int descriptor) {
#if defined(__APPLE__)
  if (fcntl(descriptor, F_FULLFSYNC) == 0) return true;  // its fsync stops at the drive's cache
#endif
  return fsync(descriptor) == 0;
}

bool swap_paths([[maybe_unused]] const char* one, [[maybe_unused]] const char* other) {
#if defined(__APPLE__)
  return renamex_np(one, other, RENAME_SWAP) == 0;
#elif defined(RENAME_EXCHANGE)
  return renameat2(AT_FDCWD, one, AT_FDCWD, other, RENAME_EXCHANGE) == 0;
#else
  return false;
#endif
}

}  // namespace cotan
