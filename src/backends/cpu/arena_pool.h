// The working memory of runs, which all executables of the process share.
//
// The pool holds no more arenas than there have been runs at once, and none larger than a live executable needs. So a
// cache of a thousand executables costs the working memory of its largest.
#pragma once

#include <cstddef>

namespace cotan::cpu {

/// While it lives, the pool may keep arenas of this size.
class ArenaDemand {
 public:
  explicit ArenaDemand(size_t bytes);
  ArenaDemand(const ArenaDemand&) = delete;
  ArenaDemand& operator=(const ArenaDemand&) = delete;
  ~ArenaDemand();

  size_t bytes() const { return bytes_; }

 private:
  size_t bytes_;
};

/// An arena for one run, aligned to a page. Taking one allocates only if the pool has none that is large enough.
class ArenaLease {
 public:
  explicit ArenaLease(const ArenaDemand& demand);
  ArenaLease(const ArenaLease&) = delete;
  ArenaLease& operator=(const ArenaLease&) = delete;
  ~ArenaLease();

  char* data() const { return data_; }

 private:
  char* data_ = nullptr;
  size_t bytes_ = 0;
};

/// The bytes in arenas that no run is using.
size_t idle_arena_bytes();

}  // namespace cotan::cpu
