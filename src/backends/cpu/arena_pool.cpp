// The pool of arenas: a short list under a lock.
#include "backends/cpu/arena_pool.h"

#include <algorithm>
#include <mutex>
#include <set>
#include <vector>

#include "backends/cpu/platform.h"
#include "ir/host_memory.h"

namespace cotan::cpu {
namespace {

struct Arena {
  char* data;
  size_t bytes;
};

struct Pool {
  std::mutex mutex;
  std::vector<Arena> idle;  // with room for those on lease, so that giving one back cannot fail
  size_t leased = 0;
  std::multiset<size_t> demands;
};

/// Never destroyed, since executables in other static objects may outlive it.
Pool& pool() {
  static Pool* const shared = new Pool;
  return *shared;
}

}  // namespace

ArenaDemand::ArenaDemand(size_t bytes) : bytes_(bytes) {
  const std::lock_guard lock(pool().mutex);
  pool().demands.insert(bytes);
}

ArenaDemand::~ArenaDemand() {
  Pool& shared = pool();
  const std::lock_guard lock(shared.mutex);
  shared.demands.erase(shared.demands.find(bytes_));
  const size_t largest = shared.demands.empty() ? 0 : *shared.demands.rbegin();
  std::erase_if(shared.idle, [&](const Arena& arena) {
    if (arena.bytes > largest) free_host(arena.data, arena.bytes);
    return arena.bytes > largest;
  });
}

ArenaLease::ArenaLease(const ArenaDemand& demand) {
  if (demand.bytes() == 0) return;
  Pool& shared = pool();
  const std::lock_guard lock(shared.mutex);
  // The latest one that fits is the likeliest to be in cache.
  const auto fit = std::find_if(shared.idle.rbegin(), shared.idle.rend(),
                                [&](const Arena& arena) { return arena.bytes >= demand.bytes(); });
  if (fit != shared.idle.rend()) {
    data_ = fit->data;
    bytes_ = fit->bytes;
    shared.idle.erase(std::next(fit).base());
  } else {
    if (!shared.idle.empty()) {
      free_host(shared.idle.back().data, shared.idle.back().bytes);
      shared.idle.pop_back();
    }
    shared.idle.reserve(shared.idle.size() + shared.leased + 1);
    bytes_ = demand.bytes();
    data_ = static_cast<char*>(allocate_host(bytes_));
    if (!data_) fail_for_memory("the working memory", bytes_);
  }
  ++shared.leased;
}

ArenaLease::~ArenaLease() {
  if (!data_) return;
  Pool& shared = pool();
  const std::lock_guard lock(shared.mutex);
  --shared.leased;
  if (bytes_ > *shared.demands.rbegin()) {
    free_host(data_, bytes_);
  } else {
    shared.idle.push_back({data_, bytes_});
  }
}

size_t idle_arena_bytes() {
  const std::lock_guard lock(pool().mutex);
  size_t bytes = 0;
  for (const Arena& arena : pool().idle) bytes += arena.bytes;
  return bytes;
}

}  // namespace cotan::cpu
