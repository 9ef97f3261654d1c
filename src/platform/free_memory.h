// How much more of the host's memory this process could use now.
#pragma once

#include <cstddef>

namespace cotan {

struct FreeMemory {
  size_t bytes = 0;  ///< With the cache of files, which the system would give up, and within the process's quota.
  size_t swap_bytes = 0;
};

/// Where the system does not say, all that it has.
FreeMemory free_host_memory();

}  // namespace cotan
