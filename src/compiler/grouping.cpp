// The rules for sharing a loop nest. A task either visits every position of the domain, or has one value for each row
// of the group's row reductions. Values pass between tasks in registers, so only position by position, or from a row to
// its own columns.
#include "compiler/grouping.h"

namespace cotan {
namespace {

/// What follows from a set of tasks and their domain.
class Members {
 public:
  Members(const TaskGraph& graph, std::span<const TaskId> tasks, const Domain& domain)
      : graph_(graph), tasks_(tasks), domain_(domain) {}

  /// The task's position among the members, or -1.
  int position_of(TaskId task) const {
    const auto found = std::ranges::lower_bound(tasks_, task);
    return found != tasks_.end() && *found == task ? static_cast<int>(found - tasks_.begin()) : -1;
  }

  /// The member that wrote what a source reads, or -1.
  int producer_of(const Source& source) const {
    if (source.buffer == kNoBuffer) return -1;
    const TaskIds& writers = graph_.uses[source.buffer].writers;
    return writers.size() == 1 ? position_of(writers[0]) : -1;
  }

  bool is_stored(const Task& task) const {
    const BufferUse& use = graph_.uses[task.results[0]];
    return use.leaves_graph || std::ranges::any_of(use.readers, [&](TaskId reader) { return position_of(reader) < 0; });
  }

  bool runs_per_row(const Task& task) const { return task.position_count() != domain_.count(); }

  /// A task's view as one over the whole domain.
  std::optional<View> over_domain(const Task& task, const View& view) const {
    if (!runs_per_row(task)) return view;
    const Task& reduction = *domain_.row_reduction;
    const std::optional<View> rows = reshaped(view, reduction.node->results[0].shape);
    if (!rows) return std::nullopt;
    return broadcast(*rows, reduction.destination.shape);
  }

 private:
  const TaskGraph& graph_;
  std::span<const TaskId> tasks_;
  const Domain& domain_;
};

/// Whether a reduction includes the innermost axis.
bool reduces_rows(const Task& task) {
  if (task.is_one_column) return false;
  const View& view = task.destination;
  int axis = view.shape.rank() - 1;
  while (view.shape[axis] == 1) --axis;
  return view.strides[axis] == 0;
}

/// The positions that the innermost run of a column reduction's kept axes spans.
int64_t kept_columns(const Task& task) { return task.is_one_column ? 1 : coalesced(task.destination).shape[-1]; }

/// The positions that the reduced axes of a row reduction span, with any kept axes between them.
int64_t reduced_span(const Task& task) {
  const View runs = coalesced(task.destination);
  return runs.shape.element_count() / (runs.strides[0] == 0 ? 1 : runs.shape[0]);
}

bool find_reductions(const TaskGraph& graph, std::span<const TaskId> tasks, Domain& domain) {
  for (const TaskId id : tasks) {
    const Task& task = graph.tasks[id];
    if (task.kind != TaskKind::Reduce) continue;
    const Task*& first = reduces_rows(task) ? domain.row_reduction : domain.column_reduction;
    if (task.position_count() != domain.count()) return false;
    if (first && coalesced(first->destination) != coalesced(task.destination)) return false;
    if (!first && !domain.cut_for(task.destination)) return false;
    first = &task;
  }
  return !domain.row_reduction || !domain.column_reduction ||
         reduced_span(*domain.row_reduction) <= kept_columns(*domain.column_reduction);
}

/// Whether `consumer` can take an operand straight from the member that computes it.
bool passes_in_register(const TaskGraph& graph, const Domain& domain, const Task& producer, const Task& consumer,
                        const Source& operand) {
  if (consumer.kind == TaskKind::Gather) return false;
  if (producer.kind == TaskKind::Reduce && !reduces_rows(producer)) return false;
  const Buffer& buffer = graph.buffers[operand.buffer];
  if (producer.kind == TaskKind::Copy && !covers(producer.destination, buffer)) return false;
  if (covers(operand.view, buffer)) return true;
  return buffer.type.shape.element_count() != domain.count() && consumer.position_count() == domain.count() &&
         coalesced(operand.view) == coalesced(domain.row_reduction->destination);
}

class KernelBuilder {
 public:
  KernelBuilder(const TaskGraph& graph, const Group& group)
      : graph_(graph), group_(group), members_(graph, group.tasks, group.domain), shape_(group.domain.shape()) {}

  Kernel build() && {
    arrange_axes();
    if (group_.call != kNoTask) {
      const BufferId product = graph_.tasks[group_.call].results[0];
      add_leaf({Opcode::Load, graph_.buffers[product].type.dtype}, access_of(product, dense_view(shape_)));
    }
    for (const TaskId id : group_.tasks) values_.push_back(add_task(graph_.tasks[id]));
    for (size_t position = 0; position < group_.tasks.size(); ++position)
      if (const Task& task = graph_.tasks[group_.tasks[position]]; members_.is_stored(task))
        add_store(task, values_[position]);
    return std::move(kernel_);
  }

 private:
  /// Sorts the axes into batch, row and column axes.
  void arrange_axes() {
    enum Role { kBatch, kRow, kColumn };
    const Domain& domain = group_.domain;
    const auto strides_of = [&](const Task* task) {
      return task ? reshaped(task->destination, shape_)->strides : Strides{};
    };
    const Strides row_strides = strides_of(domain.row_reduction), column_strides = strides_of(domain.column_reduction);
    int64_t columns = shape_.rank() > 0 ? shape_[-1] : 1;
    if (domain.column_reduction) columns = kept_columns(*domain.column_reduction);
    if (group_.call != kNoTask) columns = graph_.tasks[group_.call].node->results[0].shape[-1];

    std::array<Role, kMaxRank> roles{};
    int64_t span = 1;
    for (int axis = shape_.rank() - 1; axis >= 0; --axis) {
      span *= shape_[axis];
      if (domain.row_reduction ? row_strides[axis] == 0 : span <= columns) {
        roles[axis] = kColumn;
      } else {
        roles[axis] = column_strides[axis] == 0 ? kRow : kBatch;
      }
    }
    Ints sizes;
    for (const Role role : {kBatch, kRow, kColumn}) {
      if (role == kRow) kernel_.first_row_axis = std::ssize(sizes);
      if (role == kColumn) kernel_.first_column_axis = std::ssize(sizes);
      for (int axis = 0; axis < shape_.rank(); ++axis) {
        if (roles[axis] != role) continue;
        order_[sizes.size()] = axis;
        sizes.push_back(shape_[axis]);
      }
    }
    kernel_.domain = sizes;
  }

  int add_task(const Task& task) {
    if (task.kind == TaskKind::Copy) return add_operand(task, task.operands[0]);
    const Node& node = *task.node;
    Instruction instruction{Opcode::Compute, node.results[0].dtype, members_.runs_per_row(task), node.kind};
    if (task.kind == TaskKind::Gather) {
      instruction.opcode = Opcode::Gather;
      instruction.access = add_access(access_of(task, task.operands[0]));
      instruction.lookup = std::ssize(kernel_.lookups);
      kernel_.lookups.push_back({add_access(access_of(task, task.operands[1])), task.lookup_length, task.lookup_stride,
                                 attributes<IndexAttributes>(node).wraps, describe_node(node)});
      return add(instruction);
    }
    for (size_t index = 0; index < task.operands.size(); ++index)
      instruction.operands[index] = add_operand(task, task.operands[index]);
    if (const auto* activation = find_attributes<ActivationAttributes>(node)) instruction.activation = *activation;
    if (task.kind == TaskKind::Reduce) {
      instruction.per_row = reduces_rows(task);
      instruction.opcode = instruction.per_row ? Opcode::ReduceRow : Opcode::ReduceColumn;
    }
    return add(instruction);
  }

  int add_operand(const Task& task, const Source& source) {
    if (const int producer = members_.producer_of(source); producer >= 0) return values_[producer];
    Instruction leaf{source.opcode, source.dtype, members_.runs_per_row(task)};
    if (source.opcode != Opcode::Constant) return add_leaf(leaf, access_of(task, source));
    leaf.constant = source.constant;
    return add(leaf);
  }

  int add_leaf(Instruction leaf, const Access& access) {
    for (size_t index = 0; index < kernel_.instructions.size(); ++index) {
      const Instruction& other = kernel_.instructions[index];
      if (other.opcode == leaf.opcode && other.per_row == leaf.per_row && kernel_.accesses[other.access] == access)
        return static_cast<int>(index);
    }
    leaf.access = add_access(access);
    return add(leaf);
  }

  void add_store(const Task& task, int value) {
    const bool per_row = members_.runs_per_row(task) || (task.kind == TaskKind::Reduce && reduces_rows(task));
    const Access access = access_of(task.results[0], *members_.over_domain(task, task.destination));
    add({.opcode = Opcode::Store,
         .dtype = access.dtype,
         .per_row = per_row,
         .operands = {value, -1, -1},
         .access = add_access(access)});
  }

  Access access_of(const Task& task, const Source& source) const {
    Access access = access_of(source.buffer, *members_.over_domain(task, source.view));
    access.dtype = source.dtype;
    return access;
  }

  Access access_of(BufferId buffer, const View& view) const {
    const View refined = *reshaped(view, shape_);
    Access access{buffer, buffer == kNoBuffer ? DType::I64 : graph_.buffers[buffer].type.dtype, view.offset};
    for (int axis = 0; axis < shape_.rank(); ++axis) access.strides[axis] = refined.strides[order_[axis]];
    return access;
  }

  int add_access(const Access& access) {
    kernel_.accesses.push_back(access);
    return static_cast<int>(kernel_.accesses.size() - 1);
  }

  int add(const Instruction& instruction) {
    kernel_.instructions.push_back(instruction);
    return static_cast<int>(kernel_.instructions.size() - 1);
  }

  const TaskGraph& graph_;
  const Group& group_;
  Members members_;
  Shape shape_;                        // of the domain, in the order that tasks visit it
  std::array<int, kMaxRank> order_{};  // for each axis of the kernel, that of `shape_`
  std::vector<int> values_;            // for each member, its instruction
  Kernel kernel_;
};

}  // namespace

bool Domain::cut_at(int64_t span) {
  if (span == 1 || span == count_) return true;
  int place = 0;
  while (place < cut_count_ && cuts_[place] < span) ++place;
  const int64_t above = place < cut_count_ ? cuts_[place] : count_, below = place > 0 ? cuts_[place - 1] : 1;
  if (above == span) return true;
  if (above % span != 0 || span % below != 0 || cut_count_ == std::ssize(cuts_)) return false;
  std::copy_backward(cuts_.begin() + place, cuts_.begin() + cut_count_, cuts_.begin() + cut_count_ + 1);
  cuts_[place] = span;
  ++cut_count_;
  return true;
}

bool Domain::cut_for(const View& view) {
  int64_t span = 1, next_stride = 0;
  for (int axis = view.shape.rank() - 1; axis >= 0; --axis) {
    const int64_t size = view.shape[axis];
    if (size == 1) continue;
    if (view.strides[axis] != next_stride && !cut_at(span)) return false;
    span *= size;
    next_stride = view.strides[axis] * size;
  }
  return true;
}

Shape Domain::shape() const {
  if (count_ == 1) return {};
  Strides sizes{};
  for (int axis = 0; axis <= cut_count_; ++axis) {
    const int cut = cut_count_ - axis;
    sizes[axis] = (cut < cut_count_ ? cuts_[cut] : count_) / (cut > 0 ? cuts_[cut - 1] : 1);
  }
  return {std::span(sizes.data(), cut_count_ + 1)};
}

std::optional<Domain> find_domain(const TaskGraph& graph, std::span<const TaskId> tasks, int max_accesses) {
  int64_t count = 1;
  for (const TaskId id : tasks) count = std::max(count, graph.tasks[id].position_count());
  Domain domain(count);
  if (!find_reductions(graph, tasks, domain)) return std::nullopt;
  const int64_t rows = domain.row_reduction ? domain.row_reduction->node->results[0].shape.element_count() : count;
  const auto fits = [&](TaskId id) {
    return graph.tasks[id].position_count() == count || graph.tasks[id].position_count() == rows;
  };
  if (!std::ranges::all_of(tasks, fits)) return std::nullopt;

  const Members members(graph, tasks, domain);
  const auto cut_for = [&](const Task& task, const View& view) {
    if (!members.runs_per_row(task)) return domain.cut_for(view);
    const std::optional<View> lifted = members.over_domain(task, view);
    return lifted && domain.cut_for(*lifted);
  };
  int accesses = 0;
  for (const TaskId id : tasks) {
    const Task& task = graph.tasks[id];
    auto inner_dependencies =
        std::ranges::count_if(task.dependencies, [&](TaskId other) { return members.position_of(other) >= 0; });
    for (const Source& operand : task.operands) {
      if (const int producer = members.producer_of(operand); producer >= 0) {
        if (!passes_in_register(graph, domain, graph.tasks[tasks[producer]], task, operand)) return std::nullopt;
        --inner_dependencies;
      } else if (operand.opcode != Opcode::Constant) {
        if (!cut_for(task, operand.view)) return std::nullopt;
        ++accesses;
      }
    }
    // Any other dependency goes through memory, as a read of a concat's result does.
    if (inner_dependencies > 0 || !cut_for(task, task.destination)) return std::nullopt;
    accesses += members.is_stored(task);
  }
  if (accesses > max_accesses) return std::nullopt;
  return domain;
}

Kernel make_kernel(const TaskGraph& graph, const Group& group) { return KernelBuilder(graph, group).build(); }

}  // namespace cotan
