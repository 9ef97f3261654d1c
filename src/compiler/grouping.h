// Whether a set of tasks can share one loop nest, and the kernel that they then make.
#pragma once

#include "compiler/tasks.h"

namespace cotan {

/// The positions that a group visits. Tasks may give them different shapes, so the loops come from a common refinement
/// of all those shapes. It is kept as "cuts": the numbers of positions that one step of each loop spans.
class Domain {
 public:
  explicit Domain(int64_t count = 1) : count_(count) {}
  int64_t count() const { return count_; }

  /// False if no refinement has this cut too.
  [[nodiscard]] bool cut_at(int64_t span);
  /// Cuts wherever the strides of a view over all the positions break their run.
  [[nodiscard]] bool cut_for(const View& view);
  Shape shape() const;

  /// A task of the group that reduces over rows and one over columns, if there are any. Others have the same axes.
  const Task* row_reduction = nullptr;
  const Task* column_reduction = nullptr;

 private:
  int64_t count_;
  int cut_count_ = 0;
  std::array<int64_t, kMaxRank - 1> cuts_{};  // ascending, and each divides the next
};

struct Group {
  std::vector<TaskId> tasks;  ///< In order. One call or barrier, or any number of fusable tasks.
  Domain domain;
  TaskId call = kNoTask;  ///< For an epilogue: the call that comes first, which is not among `tasks`.
};

/// Nothing if the tasks, which are in order, cannot be one kernel of at most `max_accesses` loads and stores.
std::optional<Domain> find_domain(const TaskGraph& graph, std::span<const TaskId> tasks, int max_accesses);

/// It has no store if nothing reads the group's results.
Kernel make_kernel(const TaskGraph& graph, const Group& group);

}  // namespace cotan
