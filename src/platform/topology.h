// How a machine's processors make up cores and share caches, and how many threads are worth having on them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace cotan {

struct Topology {
  /// One for each physical core that has a permitted processor, the fastest first, as a share of that one's speed.
  std::vector<double> core_speeds;
  /// For each processor by its number: the first of those that share its last cache.
  std::vector<int> clusters;
  /// The hardware threads of the first core.
  int threads_per_core = 1;
  /// One core's share of each level of data cache, or 0 if that is not known.
  int64_t l1_bytes = 0, l2_bytes = 0;
};

/// Reads a folder that is laid out as Linux's /sys/devices. A processor of which it says nothing is a core by itself.
Topology read_topology(const std::string& folder, std::span<const int> permitted_processors);

/// This machine's, as the process's affinity mask first had it.
const Topology& machine_topology();

/// The number of threads, of at most `limit`, that finishes equal shares of work soonest.
int best_thread_count(const Topology& topology, int limit);

/// The same for this machine and process.
int default_thread_count();

/// The cluster that this thread is running in. Threads that get the same number share a cache.
int current_cluster();

}  // namespace cotan
