// Sums buckets in the host's memory: first over this process's workers, and then over the ranks.
#pragma once

#include <condition_variable>
#include <mutex>

#include "ir/stopping.h"
#include "ops/all_reduce.h"

namespace cotan {

class Mpi;

/// For each step: `expect`, and then `serve` on one thread while the workers compute on others.
class HostSums : public std::enable_shared_from_this<HostSums> {
 public:
  /// What a worker that waits for a sum throws once a worker of any rank has failed. It is no `Error`, which backends
  /// would catch and reword.
  struct Cancelled {};

  /// `mpi` may be null.
  HostSums(size_t workers, Mpi* mpi) : workers_(workers), mpi_(mpi), commitments_(workers) {}

  std::shared_ptr<Collective> collective_of(size_t worker);

  void expect(const Types& buckets);
  /// Calls a worker's `step`. Once that has started its last bucket the others may update, so it heeds no more stops.
  void take_part(size_t worker, const std::function<void(size_t)>& step);
  /// Sums each bucket as soon as all workers have started it. If a worker fails, every rank stops at the same bucket.
  void serve();
  void cancel();
  /// Whether every bucket was summed. Otherwise no worker got the last one.
  bool is_complete() const;

 private:
  class End;
  struct Bucket {
    TensorType type;
    /// One for each worker, with an element to spare, which counts the ranks that failed. The first gets the sum.
    std::vector<Tensor> parts;
    size_t started = 0;
  };

  const size_t workers_;
  Mpi* const mpi_;
  std::vector<Bucket> buckets_;
  std::vector<std::optional<Unstoppable>> commitments_;  ///< Each is for its worker's thread alone.

  mutable std::mutex mutex_;  ///< Guards what follows, and `Bucket::started`.
  std::condition_variable changed_;
  size_t summed_ = 0;
  bool is_cancelled_ = false, has_stopped_ = false;
};

}  // namespace cotan
