// One worker's step, compiled. Where the backend cannot run its all-reduces, the step is split there.
#pragma once

#include "ops/all_reduce.h"
#include "runtime/program.h"

namespace cotan {

/// The graph has one output, and at most one call of `all_reduce`.
class WorkerProgram {
 public:
  WorkerProgram(const Graph& graph, const Session& session);

  /// The output is on the device.
  Tensor run(ParameterStore& store, const Feeds& feeds, Plan* profile = nullptr) const;

  /// The types of its all-reduces, in order.
  const Types& buckets() const { return buckets_; }
  Plan plan() const;
  size_t resident_bytes() const;

 private:
  /// Adds the steps of `rest_` to those of `first_`, with one between them that takes `seconds`.
  Plan join(Plan first, const Plan& rest, double seconds) const;

  Types buckets_;
  std::shared_ptr<const Program> first_;  ///< All of it, or up to the all-reduces, whose parts are then its outputs.
  std::shared_ptr<const Program> rest_;   ///< Null unless it is split. The sums are inputs.
  std::shared_ptr<HostCollective> collective_;
};

}  // namespace cotan
