// Runs the shared passes in turn, and makes steps of the groups that fusion found.
#include "compiler/schedule.h"

#include <utility>

#include "compiler/fusion.h"
#include "compiler/memory_plan.h"
#include "compiler/ordering.h"
#include "compiler/work.h"

namespace cotan {
namespace {

void add_once(std::vector<BufferId>& buffers, BufferId buffer) {
  if (buffer != kNoBuffer && std::ranges::find(buffers, buffer) == buffers.end()) buffers.push_back(buffer);
}

std::vector<TaskId> all_tasks(const Group& group) {
  std::vector<TaskId> tasks = group.tasks;
  if (group.call != kNoTask) tasks.insert(std::ranges::lower_bound(tasks, group.call), group.call);
  return tasks;
}

/// A barrier gives a step with nothing to do, and so does a kernel whose results only a barrier waited for.
Step make_step(const Graph& graph, const Target& target, const TaskGraph& tasks, const Group& group) {
  Step step;
  for (const TaskId id : all_tasks(group)) {
    const Task& task = tasks.tasks[id];
    if (task.node) step.nodes.push_back(task.node);
    if (task.kind != TaskKind::Call) continue;
    step.call = task.node;
    for (const Source& operand : task.operands) step.operands.push_back({operand.buffer, operand.view});
    for (const BufferId result : task.results) {
      const BufferUse& use = tasks.uses[result];
      const bool is_left_out =
          use.readers.empty() && !use.leaves_graph && target.may_omit(graph, *task.node, step.results.size());
      step.results.push_back(is_left_out ? kNoBuffer : result);
    }
  }
  if (tasks.tasks[group.tasks[0]].is_fusable()) {
    step.kernel = make_kernel(tasks, group);
    if (!step.kernel->has(Opcode::Store)) step.kernel.reset();
  }
  if (step.call && step.kernel) {
    const BufferUse& use = tasks.uses[step.results[0]];
    step.keeps_result = use.leaves_graph || std::ranges::any_of(use.readers, [&](TaskId reader) {
                          return !std::ranges::binary_search(group.tasks, reader);
                        });
  }
  return step;
}

/// A task behind a barrier is a recomputation, whose indices the first computation has checked.
bool checks_indices(const Task& task) {
  if (!task.node || task.kind == TaskKind::Copy) return false;
  using enum OpKind;
  const OpKind kind = task.node->kind;
  // A backend's own step that starts with indices may stand for one of these.
  const DType first = task.operands.empty() ? DType::F32 : task.operands[0].dtype;
  const bool is_own_gather = kind == BackendOp && (first == DType::I32 || first == DType::I64);
  const bool takes_labels =
      kind == SoftmaxCrossEntropy || kind == LinearCrossEntropy || kind == LinearCrossEntropyBackward;
  return (kind == Gather || kind == QuantizedGather || takes_labels || is_own_gather) &&
         std::ranges::all_of(task.operands, [](const Source& operand) { return operand.gate == kNoTask; });
}

std::vector<StepNeeds> find_needs(const TaskGraph& tasks, const std::vector<Group>& groups,
                                  const std::vector<Step>& steps) {
  std::vector<int> step_of(tasks.tasks.size());
  for (int step = 0; step < std::ssize(groups); ++step) {
    for (const TaskId id : groups[step].tasks) step_of[id] = step;
    if (groups[step].call != kNoTask) step_of[groups[step].call] = step;
  }
  std::vector<StepNeeds> all;
  std::vector<int> last_needed_by(steps.size(), -1);
  for (int step = 0; step < std::ssize(groups); ++step) {
    StepNeeds needs{steps[step].reads(), steps[step].writes(), {}, groups[step].tasks.back()};
    last_needed_by[step] = step;
    for (const TaskId id : all_tasks(groups[step])) {
      const Task& task = tasks.tasks[id];
      needs.checks_indices |= checks_indices(task);
      for (const TaskId dependency : task.dependencies)
        if (std::exchange(last_needed_by[step_of[dependency]], step) != step)
          needs.dependencies.push_back(step_of[dependency]);
      // A group stands where the first of its tasks that others wait for stood.
      if (std::ranges::any_of(task.dependents, [&](TaskId other) { return step_of[other] != step; }))
        needs.position = std::min(needs.position, id);
    }
    all.push_back(std::move(needs));
  }
  return all;
}

}  // namespace

std::vector<BufferId> Step::reads() const {
  std::vector<BufferId> buffers;
  for (const BufferView& operand : operands) add_once(buffers, operand.buffer);
  if (!kernel) return buffers;
  for (const Instruction& instruction : std::span(kernel->instructions).subspan(call ? 1 : 0))
    if (instruction.access >= 0 && instruction.opcode != Opcode::Store)
      add_once(buffers, kernel->accesses[instruction.access].buffer);
  for (const Lookup& lookup : kernel->lookups) add_once(buffers, kernel->accesses[lookup.index_access].buffer);
  return buffers;
}

std::vector<BufferId> Step::writes() const {
  std::vector<BufferId> buffers;
  for (const BufferId result : results) add_once(buffers, result);
  if (!kernel) return buffers;
  for (const Instruction& instruction : kernel->instructions)
    if (instruction.opcode == Opcode::Store) add_once(buffers, kernel->accesses[instruction.access].buffer);
  return buffers;
}

ScheduledGraph make_schedule(const Graph& graph, const Target& target) {
  TaskGraph tasks = make_tasks(graph, target);
  const std::vector<Group> groups = fuse(graph, tasks, target);
  std::vector<Step> steps;
  steps.reserve(groups.size());
  for (const Group& group : groups) steps.push_back(make_step(graph, target, tasks, group));
  const std::vector<int> order = order_steps(find_needs(tasks, groups, steps), tasks);
  if (order.size() != steps.size()) fail(ErrorKind::Internal, "fusion made steps that wait for each other");

  ScheduledGraph schedule{std::move(tasks.buffers), std::move(tasks.constants)};
  for (const int index : order)
    if (steps[index].call || steps[index].kernel) schedule.steps.push_back(std::move(steps[index]));
  plan_memory(graph, target, tasks.updates, schedule);
  return schedule;
}

Plan::Step describe_step(const ScheduledGraph& schedule, const Step& step, std::string_view call_name) {
  Plan::Step result{std::string(call_name)};
  if (step.kernel) result.kernel += (step.call ? "+" : "") + summarize(*step.kernel);
  for (const Node* node : step.nodes)
    if (!node->name.empty() && std::ranges::find(result.nodes, node->name.text()) == result.nodes.end())
      result.nodes.push_back(node->name);
  for (const auto& [buffer, view] : step.operands)
    result.operands.push_back({view.shape, schedule.buffers[buffer].type.dtype});
  if (step.call) result.flops = least_flops(*step.call, result.operands);
  result.bytes = least_bytes(schedule, step);
  for (const BufferId buffer : step.reads())
    if (std::ranges::find(step.operands, buffer, &BufferView::buffer) == step.operands.end())
      result.operands.push_back(schedule.buffers[buffer].type);
  for (const BufferId buffer : step.writes())
    if (step.keeps_result || buffer != step.results[0]) result.results.push_back(schedule.buffers[buffer].type);
  return result;
}

}  // namespace cotan
