// The workers of a data-parallel run, in this process and in the job's others, and what connects them.
#pragma once

#include "cotan/trainer.h"
#include "ops/all_reduce.h"
#include "runtime/job.h"

namespace cotan {

class HostSums;

/// Workers are numbered by rank, and within a rank in the order of its devices.
class Group {
 public:
  /// Every rank must make one. A single device stands for another card on each rank of a machine, and `threads` of 0
  /// for an even part of its cores.
  Group(const Job& job, std::vector<Device> devices, const Session& settings, int threads);

  /// All of them, with equal shares.
  const std::vector<Worker>& workers() const { return workers_; }
  /// Whether they all have the same hardware, and so the same speed and the same rounding.
  bool is_uniform() const { return is_uniform_; }

  /// This process's workers, of which the first has the number `first_worker()`.
  const std::vector<Session>& sessions() const { return sessions_; }
  size_t first_worker() const { return first_worker_; }
  const std::shared_ptr<Collective>& collective(size_t local) const { return collectives_[local]; }

  /// Makes ready for a step whose all-reduces have these types. It involves no other rank.
  void expect(const Types& buckets);
  /// Calls `step` for each of this process's workers at once. If one throws before it has started its last all-reduce,
  /// no worker of any rank gets that sum, and all ranks throw. After any other failure, `expect` throws.
  void run(const std::function<void(size_t local)>& step);

 private:
  void connect(const std::vector<std::string>& addresses);
  void run_on_host(const std::function<void(size_t)>& step);

  Job job_;
  std::vector<Worker> workers_;
  bool is_uniform_ = true, is_broken_ = false;
  std::vector<Session> sessions_;
  size_t first_worker_ = 0;
  std::shared_ptr<HostSums> host_sums_;  ///< Null where NCCL does the work.
  std::vector<std::shared_ptr<Collective>> collectives_;
};

}  // namespace cotan
