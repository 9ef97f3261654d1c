// The op that sums a value over the workers of a data-parallel step, and how a worker reaches the others.
#pragma once

#include "ops/op.h"

namespace cotan {

/// One worker's end of a group. A backend claims an all-reduce if it knows the kind.
class Collective {
 public:
  virtual ~Collective() = default;
  /// Gives up the sums that are under way, so that nobody waits for this worker. Any thread may call it.
  virtual void cancel() = 0;
};

/// Sums buckets in the host's memory, while the worker goes on computing.
class HostCollective : public Collective {
 public:
  /// Where this worker puts its part of a bucket.
  virtual Tensor part(int bucket) const = 0;
  /// Says that the part is there, and returns at once.
  virtual void start(int bucket) = 0;
  /// Waits for the sum, which stays until the next step.
  virtual Tensor finish(int bucket) = 0;
};

/// An all-reduce is two nodes, so that other work can go between them. Their second operand only gives an order.
///
///   Start   (part, the start before it, if any) -> a value of the part's type, which only `Finish` can read
///   Finish  (its start, the last start)         -> the sum
struct AllReduceAttributes {
  enum Half { Start, Finish };
  Half half;
  int bucket;
  std::shared_ptr<Collective> collective;  ///< Null for a worker that is alone.
};
std::string describe(const AllReduceAttributes& all_reduce);

/// The sum of each bucket over all workers. They must have buckets of the same types, and start them in this order.
/// No worker waits for a sum before it has started the last.
Values all_reduce(const Values& buckets, const std::shared_ptr<Collective>& collective);

/// Null unless the node is that half of an all-reduce.
const AllReduceAttributes* find_all_reduce(const Node& node, AllReduceAttributes::Half half);

/// Its row of the op table.
Op all_reduce_op();

}  // namespace cotan
