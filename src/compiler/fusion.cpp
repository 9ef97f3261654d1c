// Fusion merges groups two at a time, greedily, in rounds that go from the surest gain to the least sure.
//
// No merge may close a cycle. Searching for one would take quadratic time, so each group has a time instead, which
// rises along every dependency. Two groups may merge if some time lies after all that they need and before all that
// need them.
#include "compiler/fusion.h"

#include <cmath>
#include <iterator>

#include "compiler/formulas.h"

namespace cotan {
namespace {

// Each merge checks the whole group, so this bound keeps the pass linear. Longer chains gain little from one pass less.
constexpr size_t kMaxGroupTasks = 64;

bool reads_f64(const Task& task) {
  return std::ranges::any_of(task.operands, [](const Source& operand) { return operand.dtype == DType::F64; });
}

class Fuser {
 public:
  Fuser(const Graph& graph, const TaskGraph& tasks, const Target& target)
      : graph_(graph), tasks_(tasks), target_(target), groups_(tasks.tasks.size()) {
    for (TaskId id = 0; id < std::ssize(tasks.tasks); ++id) {
      groups_[id].tasks = {id};
      if (task(id).is_fusable())
        groups_[id].domain = *find_domain(tasks, groups_[id].tasks, target.max_kernel_accesses);
      group_of_.push_back(id);
      times_.push_back(id);
      is_formula_.push_back(target.runs_formulas && reads_f64(task(id)));
    }
    if (target.runs_formulas) bring_coefficients_forward();
  }

  std::vector<Group> run() && {
    const auto count = static_cast<TaskId>(tasks_.tasks.size());
    for (TaskId id = count - 1; id >= 0; --id) join_only_consumer(id);
    for (TaskId id = 0; id < count; ++id)
      for (const TaskId dependency : task(id).dependencies) merge(dependency, id);
    for (const BufferUse& use : tasks_.uses) join_sibling_reductions(use);
    // From the end, so that work on the results of two calls follows the later one.
    for (TaskId id = count - 1; id >= 0; --id)
      if (task(id).kind == TaskKind::Call) attach_epilogue(id);
    std::erase_if(groups_, [](const Group& group) { return group.tasks.empty(); });
    return std::move(groups_);
  }

 private:
  const Task& task(TaskId id) const { return tasks_.tasks[id]; }

  /// Work on a formula's coefficients, which larger tasks then broadcast, gets the earliest time that it can have.
  /// Otherwise one that the backward pass makes would stand between that and the forward pass.
  void bring_coefficients_forward() {
    const auto count = static_cast<TaskId>(tasks_.tasks.size());
    std::vector<bool> is_coefficient(count);
    for (TaskId id = count - 1; id >= 0; --id) {
      if (!is_formula_[id] || task(id).kind != TaskKind::Map) continue;
      is_coefficient[id] = std::ranges::any_of(task(id).dependents, [&](TaskId reader) {
        return is_coefficient[reader] || task(reader).position_count() > task(id).position_count();
      });
    }
    const double moment = 0.25 / count;
    for (TaskId id = 0; id < count; ++id) {
      if (!is_coefficient[id]) continue;
      times_[id] = -0.5;
      for (const TaskId other : task(id).dependencies) times_[id] = std::max(times_[id], times_[other] + moment);
    }
  }

  /// A value that only one group reads need never reach memory. This comes first so that such work stays with its
  /// reader: in a backward pass, say, and not in the forward pass whose results it uses.
  void join_only_consumer(TaskId id) {
    const TaskIds& dependents = task(id).dependents;
    if (dependents.empty()) return;
    const auto is_with_first = [&](TaskId other) { return group_of_[other] == group_of_[dependents[0]]; };
    if (std::ranges::all_of(dependents, is_with_first)) merge(id, dependents[0]);
  }

  /// Reductions of one buffer can share the pass over it.
  void join_sibling_reductions(const BufferUse& use) {
    TaskId previous = kNoTask;
    for (const TaskId reader : use.readers) {
      const Domain& domain = groups_[group_of_[reader]].domain;
      if (!domain.row_reduction && !domain.column_reduction) continue;
      if (domain.count() != tasks_.buffers[&use - tasks_.uses.data()].type.shape.element_count()) continue;
      if (previous != kNoTask) merge(previous, reader);
      previous = reader;
    }
  }

  void merge(TaskId first, TaskId second) {
    if (!task(first).is_fusable() || !task(second).is_fusable()) return;
    const int from = group_of_[first], into = group_of_[second];
    const Group &a = groups_[from], &b = groups_[into];
    const bool is_formula = is_formula_[from] || is_formula_[into];
    const size_t max_tasks = is_formula ? kMaxFormulaTasks : kMaxGroupTasks;
    if (from == into || a.tasks.size() + b.tasks.size() > max_tasks) return;
    if (a.domain.count() != b.domain.count() && !a.domain.row_reduction && !b.domain.row_reduction) return;

    merged_.clear();
    std::ranges::merge(a.tasks, b.tasks, std::back_inserter(merged_));
    const std::optional<Domain> domain =
        find_domain(tasks_, merged_, is_formula ? kMaxFormulaAccesses : target_.max_kernel_accesses);
    if (!domain || !unite(from, into, merged_)) return;
    groups_[into].tasks = merged_;
    groups_[into].domain = *domain;
    is_formula_[into] = is_formula;
  }

  void attach_epilogue(TaskId call) {
    const Node& node = *task(call).node;
    if (node.results[0].shape.rank() == 0 || !target_.takes_epilogue(graph_, node)) return;
    for (const TaskId reader : tasks_.uses[task(call).results[0]].readers) {
      Group& group = groups_[group_of_[reader]];
      Domain domain = group.domain;
      if (!task(reader).is_fusable() || !can_follow(group, call) || !domain.cut_at(node.results[0].shape[-1])) continue;
      merged_ = group.tasks;
      merged_.push_back(call);
      if (!unite(group_of_[call], group_of_[reader], merged_)) continue;
      group.call = call;
      group.domain = domain;
      return;
    }
  }

  /// Whether a group reads nothing of a call but its first result, position by position.
  bool can_follow(const Group& group, TaskId call) const {
    if (group.call != kNoTask || group.domain.row_reduction || group.domain.column_reduction) return false;
    const std::vector<BufferId>& results = task(call).results;
    for (const TaskId id : group.tasks) {
      for (const Source& operand : task(id).operands) {
        if (std::ranges::find(results, operand.buffer) == results.end()) continue;
        if (operand.buffer != results[0] || task(id).kind == TaskKind::Gather) return false;
        if (!covers(operand.view, tasks_.buffers[operand.buffer])) return false;
      }
    }
    return true;
  }

  /// Empties one group into another, unless there is no time for them together. `members` are the tasks of both.
  bool unite(int from, int into, const std::vector<TaskId>& members) {
    double earliest = -1, latest = static_cast<double>(groups_.size());
    const auto is_outside = [&](TaskId id) { return group_of_[id] != from && group_of_[id] != into; };
    for (const TaskId id : members) {
      for (const TaskId other : task(id).dependencies)
        if (is_outside(other)) earliest = std::max(earliest, times_[group_of_[other]]);
      for (const TaskId other : task(id).dependents)
        if (is_outside(other)) latest = std::min(latest, times_[group_of_[other]]);
    }
    // An early time leaves most room for the merges of what follows.
    const auto [early, late] = std::minmax(times_[from], times_[into]);
    for (const double time : {early, late, (earliest + latest) / 2}) {
      if (time <= earliest || time >= latest) continue;
      times_[into] = time;
      for (const TaskId id : groups_[from].tasks) group_of_[id] = into;
      groups_[from].tasks.clear();
      return true;
    }
    return false;
  }

  const Graph& graph_;
  const TaskGraph& tasks_;
  const Target& target_;
  std::vector<Group> groups_;
  std::vector<double> times_;     // for each group
  std::vector<bool> is_formula_;  // for each group
  std::vector<int> group_of_;     // for each task
  std::vector<TaskId> merged_;
};

}  // namespace

std::vector<Group> fuse(const Graph& graph, const TaskGraph& tasks, const Target& target) {
  return Fuser(graph, tasks, target).run();
}

}  // namespace cotan
