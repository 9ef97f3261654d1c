// Reads cores and caches from sysfs on Linux, and from sysctl on macOS.
#include "platform/topology.h"

#include <algorithm>
#include <fstream>
#include <functional>
#include <set>

#include "platform/system.h"

#if defined(__linux__)
#include <sched.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace cotan {
namespace {

// An efficiency core beside a performance core, where the system gives no figure. It has half the vector units or
// fewer, and a slower clock.
constexpr double kEfficiencyCoreSpeed = 0.4;
// Linux's own limit. It bounds what a list of processors can make us allocate.
constexpr int kMostProcessors = 8192;

/// The number that a file opens with, or 0.
int64_t read_integer(const std::string& path) {
  int64_t number = 0;
  std::ifstream(path) >> number;
  return number;
}

/// The processors of a list such as "0-3,8,10-11".
std::set<int> read_processors(const std::string& path) {
  std::set<int> processors;
  std::ifstream file(path);
  for (int first = 0; file >> first && first >= 0; file.ignore()) {
    int last = first;
    if (file.peek() == '-') file.ignore() >> last;
    for (int processor = first; processor <= std::min(last, kMostProcessors - 1); ++processor)
      processors.insert(processor);
  }
  return processors;
}

class Sysfs {
 public:
  explicit Sysfs(std::string folder)
      : folder_(std::move(folder)), atoms_(read_processors(folder_ + "/cpu_atom/cpus")) {}

  /// The hardware threads of a processor's core.
  std::set<int> siblings(int processor) const {
    return read_processors(path(processor, "topology/thread_siblings_list"));
  }

  int threads_per_core() const { return std::max(1, static_cast<int>(siblings(0).size())); }

  /// Intel lists its efficiency cores, and Arm and AMD give each core a capacity, of which the greatest is 1,024.
  double speed(int processor) const {
    if (!atoms_.empty()) return atoms_.contains(processor) ? kEfficiencyCoreSpeed : 1;
    const int64_t capacity = read_integer(path(processor, "cpu_capacity"));
    return capacity > 0 ? static_cast<double>(capacity) / 1024 : 1;
  }

  /// Those that share its level 3 cache, or its level 2 if it has no other.
  std::set<int> cluster(int processor) const {
    const std::set<int> sharers = read_processors(path(processor, "cache/index3/shared_cpu_list"));
    return sharers.empty() ? read_processors(path(processor, "cache/index2/shared_cpu_list")) : sharers;
  }

  /// The kernel lists the level 1 data cache, the instruction cache and level 2, in that order and in KiB. It is always
  /// the first processor's, since blocks are cut by it, and results should not depend on the affinity mask.
  int64_t cache_share(int level) const {
    const std::string cache = path(0, level == 1 ? "cache/index0/" : "cache/index2/");
    // No cores share a level 1 cache. A virtual machine that says so has made up its lists, but not the sizes.
    const bool is_believed = cores_sharing(path(0, "cache/index0/")) == 1;
    return read_integer(cache + "size") * 1024 / (is_believed ? cores_sharing(cache) : 1);
  }

 private:
  int64_t cores_sharing(const std::string& cache) const {
    return std::max<int64_t>(1, std::ssize(read_processors(cache + "shared_cpu_list")) / threads_per_core());
  }

  std::string path(int processor, const char* file) const {
    return folder_ + "/system/cpu/cpu" + std::to_string(processor) + "/" + file;
  }

  std::string folder_;
  std::set<int> atoms_;
};

#if defined(__linux__)

Topology read_this_machine() {
  std::vector<int> permitted;
  if (cpu_set_t mask; sched_getaffinity(getpid(), sizeof mask, &mask) == 0) {
    for (int processor = 0; processor < CPU_SETSIZE; ++processor)
      if (CPU_ISSET(processor, &mask)) permitted.push_back(processor);
  }
  return read_topology("/sys/devices", permitted);
}

int current_processor() { return sched_getcpu(); }

#else

Topology read_this_machine() {
  Topology topology;
#if defined(__APPLE__)
  const auto setting = [](const char* name) {
    int64_t value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
  };
  topology.core_speeds.assign(setting("hw.physicalcpu"), 1);
  const int64_t slow_cores = std::min<int64_t>(setting("hw.perflevel1.physicalcpu"), std::ssize(topology.core_speeds));
  std::fill_n(topology.core_speeds.rbegin(), slow_cores, kEfficiencyCoreSpeed);
  topology.l1_bytes = setting("hw.perflevel0.l1dcachesize");
  topology.l2_bytes = setting("hw.perflevel0.l2cachesize") / std::max<int64_t>(1, setting("hw.perflevel0.cpusperl2"));
#endif
  return topology;
}

int current_processor() { return -1; }

#endif

}  // namespace

Topology read_topology(const std::string& folder, std::span<const int> permitted_processors) {
  const Sysfs sysfs(folder);
  Topology topology{
      .threads_per_core = sysfs.threads_per_core(), .l1_bytes = sysfs.cache_share(1), .l2_bytes = sysfs.cache_share(2)};
  std::set<int> counted, cluster;
  for (const int processor : permitted_processors) {
    if (!cluster.contains(processor)) cluster = sysfs.cluster(processor);
    topology.clusters.resize(std::max<size_t>(topology.clusters.size(), processor + 1));
    topology.clusters[processor] = cluster.empty() ? 0 : *cluster.begin();
    if (counted.contains(processor)) continue;
    counted.merge(sysfs.siblings(processor));
    topology.core_speeds.push_back(sysfs.speed(processor));
  }
  std::vector<double>& speeds = topology.core_speeds;
  std::ranges::sort(speeds, std::greater());
  for (size_t core = speeds.size(); core-- > 0;) speeds[core] /= speeds[0];
  return topology;
}

const Topology& machine_topology() {
  static const Topology& topology = *new Topology(read_this_machine());  // helpers may read it while the process exits
  return topology;
}

int best_thread_count(const Topology& topology, int limit) {
  if (topology.core_speeds.empty()) return limit;
  // Equal shares go at the pace of the slowest core, so slow cores count only if there are enough of them.
  const auto pace = [&](int threads) { return threads * topology.core_speeds[threads - 1]; };
  int best = 1;
  for (int threads = 2; threads <= std::min<int64_t>(limit, std::ssize(topology.core_speeds)); ++threads)
    if (pace(threads) > pace(best)) best = threads;
  // A second thread on each core would find its vector units busy, and halve its caches. But a small virtual machine
  // is often shown as one core whatever it runs on, and two threads lose little if that is true.
  return std::max(best, std::min(limit, 2));
}

int default_thread_count() {
  static const int threads = best_thread_count(machine_topology(), std::max(1, permitted_cores()));
  return threads;
}

int current_cluster() {
  const std::vector<int>& clusters = machine_topology().clusters;
  const int processor = current_processor();
  return processor >= 0 && processor < std::ssize(clusters) ? clusters[processor] : 0;
}

}  // namespace cotan
