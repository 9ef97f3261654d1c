// Turns nodes into tasks. Views only change strides, and a copy is made only where strides cannot express one.
#include "compiler/tasks.h"

#include <utility>

#include "compiler/formulas.h"
#include "ops/op.h"
#include "ops/reductions.h"

namespace cotan {
namespace {

Source constant_source(const TensorType& type, Scalar value) {
  return {.opcode = Opcode::Constant, .dtype = type.dtype, .view = {type.shape}, .constant = value};
}

bool is_empty(const TensorType& type) { return type.shape.element_count() == 0; }

bool is_elementwise(const Node& node) {
  switch (node.kind) {
    case OpKind::Relu:
    case OpKind::ReluBackward:
    case OpKind::Activation:
    case OpKind::ActivationBackward: return true;
    default: return op_of(node).op_class == OpClass::Elementwise;
  }
}

/// What a node that reduces or multiplies gives when it has nothing to work on.
std::optional<Scalar> result_without_terms(OpKind kind, DType dtype) {
  switch (kind) {
    case OpKind::ReduceSum:
    case OpKind::ReduceProd:
    case OpKind::ReduceMax:
    case OpKind::ReduceMin: return reduction_identity(kind, dtype);
    case OpKind::MatMul:
    case OpKind::Conv:
    case OpKind::ConvBackwardInput:
    case OpKind::ConvBackwardWeight:
    case OpKind::WindowSum: return 0;
    default: return std::nullopt;
  }
}

class TaskBuilder {
 public:
  TaskBuilder(const Graph& graph, const Target& target)
      : graph_(graph), target_(target), sources_(graph), copies_(graph, kNoBuffer) {}

  TaskGraph build() && {
    for (size_t index = 0; index < graph_.inputs().size(); ++index)
      place_source(graph_.inputs()[index].id, {Storage::Input, index});
    for (size_t index = 0; index < graph_.params().size(); ++index)
      place_source(graph_.params()[index].id, {Storage::Parameter, index});

    const std::vector<bool> live = live_nodes(graph_);
    result_.tasks.reserve(graph_.nodes().size());
    for (uint32_t index = 0; index < graph_.nodes().size(); ++index) {
      node_ = &graph_.nodes()[index];
      if (live[index] && node_->kind != OpKind::Input && node_->kind != OpKind::Parameter) add_node(index);
    }

    node_ = nullptr;
    for (size_t index = 0; index < graph_.outputs().size(); ++index) {
      const BufferId buffer = claim(graph_.outputs()[index].id);
      result_.buffers[buffer].place = {Storage::Output, index};
    }
    for (const auto& [parameter, value] : graph_.updates())
      if (parameter != value && !is_empty(graph_.type(value)))
        result_.updates.push_back({sources_[parameter].buffer, claim(value)});
    return std::move(result_);
  }

 private:
  void add_node(uint32_t index) {
    const Node& node = *node_;
    if (std::ranges::all_of(node.results, is_empty)) {
      for (uint32_t result = 0; result < node.results.size(); ++result)
        sources_[{index, result}] = constant_source(node.results[result], 0);
    } else if (std::optional<Source> source = without_call(node)) {
      sources_[{index, 0}] = *source;
    } else {
      const std::vector<BufferId> results = add_call(node);
      for (uint32_t result = 0; result < results.size(); ++result) sources_[{index, result}] = whole(results[result]);
    }
  }

  std::optional<Source> without_call(const Node& node) {
    const TensorType& type = node.results[0];
    switch (node.kind) {
      case OpKind::Fill: return constant_source(type, attributes<FillAttributes>(node).value);
      case OpKind::Constant:
        result_.constants.push_back(attributes<ConstantAttributes>(node).value);
        return whole(add_buffer(type, {Storage::Constant, result_.constants.size() - 1}));
      case OpKind::StopGradient: return sources_[node.operands[0]];
      case OpKind::Barrier: return add_barrier(node);
      case OpKind::Concat: return add_concat(node);
      case OpKind::Pad: return add_pad(node);
      case OpKind::Reshape:
      case OpKind::Transpose:
      case OpKind::Broadcast:
      case OpKind::Slice:
      case OpKind::Reverse: return add_view(node);
      case OpKind::BackendOp: return std::nullopt;
      default: break;
    }
    if (std::ranges::any_of(node.operands, [&](ValueId operand) { return is_empty(graph_.type(operand)); })) {
      if (const std::optional<Scalar> value = result_without_terms(node.kind, type.dtype))
        return constant_source(type, *value);
      return std::nullopt;
    }
    const bool is_reduction = op_of(node).op_class == OpClass::Reduction;
    if (is_reduction && graph_.type(node.operands[0]) == type) return sources_[node.operands[0]];
    const bool is_fusable =
        is_reduction || is_elementwise(node) || node.kind == OpKind::Gather || node.kind == OpKind::Iota;
    if (!is_fusable || !target_.fuses(graph_, node)) return std::nullopt;
    if (node.kind == OpKind::Iota) return iota_source(node);
    if (node.kind == OpKind::Gather) return add_gather(node);

    Task task{is_reduction ? TaskKind::Reduce : TaskKind::Map};
    task.operands.reserve(node.operands.size());
    for (const ValueId operand : node.operands) task.operands.push_back(sources_[operand]);
    task.destination = broadcast(dense_view(type.shape), task.operands[0].view.shape);
    task.is_one_column = target_.runs_formulas && is_long_total(graph_, node);
    return add_with_result(std::move(task), type);
  }

  static Source iota_source(const Node& node) {
    const auto& [shape, dtype] = node.results[0];
    const int64_t axis = attributes<AxisAttributes>(node).axis;
    Source source{.opcode = Opcode::Index, .dtype = dtype, .view = {shape}};
    source.view.strides[axis] = shape[axis] > 1;
    return source;
  }

  Source add_view(const Node& node) {
    Source source = sources_[node.operands[0]];
    std::optional<View> view = view_through(node, source.view);
    if (!view) {
      source = dense_copy(node.operands[0]);
      view = view_through(node, source.view);
    }
    source.view = *view;
    return source;
  }

  Source add_barrier(const Node& node) {
    Task task{TaskKind::Barrier};
    for (const ValueId operand : node.operands) depend_on(task, sources_[operand]);
    Source source = sources_[node.operands[0]];
    source.gate = add(std::move(task));
    return source;
  }

  Source add_gather(const Node& node) {
    const auto& type = node.results[0];
    const int64_t axis = attributes<IndexAttributes>(node).axis;
    Source table = in_memory(node.operands[0]), indices = in_memory(node.operands[1]);
    Task task{TaskKind::Gather};
    task.lookup_length = table.view.shape[axis];
    task.lookup_stride = std::exchange(table.view.strides[axis], 0);
    table.view.shape = indices.view.shape = type.shape;
    task.operands = {table, indices};
    task.destination = dense_view(type.shape);
    return add_with_result(std::move(task), type);
  }

  Source add_concat(const Node& node) {
    const int64_t axis = attributes<AxisAttributes>(node).axis;
    const Source result = whole(add_buffer(node.results[0]));
    const int rank = result.view.shape.rank();
    Ints start(rank, 0);
    for (const ValueId operand : node.operands) {
      const Source& part = sources_[operand];
      add_copy(part, result.buffer, sliced(result.view, part.view.shape, start, Ints(rank, 1)));
      start[axis] += part.view.shape[axis];
    }
    return result;
  }

  Source add_pad(const Node& node) {
    const auto& pad = attributes<PadAttributes>(node);
    const TensorType& type = node.results[0];
    const Source inside = sources_[node.operands[0]];
    if (inside.view.shape.element_count() == 0) return constant_source(type, pad.value);

    const Source result = whole(add_buffer(type));
    const int rank = type.shape.rank();
    const auto fill = [&](const Shape& shape, const Ints& start) {
      return add_copy(constant_source({shape, type.dtype}, pad.value), result.buffer,
                      sliced(result.view, shape, start, Ints(rank, 1)));
    };
    Ints start(rank, 0), step = pad.interior;
    TaskId background = kNoTask;
    if (std::ranges::any_of(step, [](int64_t gap) { return gap > 0; })) {
      background = fill(type.shape, start);
    } else {  // only the borders, each within those of the earlier axes
      Shape shape = type.shape;
      for (int axis = 0; axis < rank; ++axis) {
        fill(shape.with(axis, pad.before[axis]), start);
        start[axis] = type.shape[axis] - pad.after[axis];
        fill(shape.with(axis, pad.after[axis]), start);
        start[axis] = pad.before[axis];
        shape = shape.with(axis, inside.view.shape[axis]);
      }
    }
    for (int64_t& gap : step) ++gap;
    add_copy(inside, result.buffer, sliced(result.view, inside.view.shape, pad.before, step), background);
    return result;
  }

  std::vector<BufferId> add_call(const Node& node) {
    Task task{TaskKind::Call};
    for (size_t index = 0; index < node.operands.size(); ++index) {
      const Source& source = sources_[node.operands[index]];
      const bool is_readable =
          source.opcode == Opcode::Load && (covers(source.view, result_.buffers[source.buffer]) ||
                                            target_.reads_in_place(graph_, node, index, source.view));
      task.operands.push_back(is_readable ? source : dense_copy(node.operands[index]));
    }
    for (const TensorType& type : node.results) task.results.push_back(add_buffer(type));
    return result_.tasks[add(std::move(task))].results;
  }

  /// A buffer that holds the value, and that nothing else has claimed as an output or update.
  BufferId claim(ValueId value) {
    const Source& source = sources_[value];
    BufferId buffer = source.buffer;
    if (source.opcode != Opcode::Load || result_.buffers[buffer].place.storage != Storage::Arena ||
        result_.uses[buffer].leaves_graph || !covers(source.view, result_.buffers[buffer])) {
      buffer = add_buffer(graph_.type(value));
      add_copy(source, buffer, dense_view(source.view.shape));
    }
    result_.uses[buffer].leaves_graph = true;
    return buffer;
  }

  Source in_memory(ValueId value) {
    return sources_[value].opcode == Opcode::Load ? sources_[value] : dense_copy(value);
  }

  Source dense_copy(ValueId value) {
    if (copies_[value] == kNoBuffer) {
      copies_[value] = add_buffer(graph_.type(value));
      add_copy(sources_[value], copies_[value], dense_view(graph_.type(value).shape));
    }
    return whole(copies_[value]);
  }

  TaskId add_copy(const Source& from, BufferId to, const View& destination, TaskId after = kNoTask) {
    if (destination.shape.element_count() == 0) return kNoTask;
    Task task{.kind = TaskKind::Copy, .operands = {from}, .results = {to}, .destination = destination};
    if (after != kNoTask) task.dependencies.push_back(after);
    return add(std::move(task));
  }

  Source add_with_result(Task task, const TensorType& type) {
    const BufferId result = add_buffer(type);
    task.results = {result};
    add(std::move(task));
    return whole(result);
  }

  TaskId add(Task task) {
    const auto id = static_cast<TaskId>(result_.tasks.size());
    task.node = node_;
    for (const Source& operand : task.operands) {
      depend_on(task, operand);
      if (operand.buffer != kNoBuffer) result_.uses[operand.buffer].readers.push_back(id);
    }
    for (const BufferId result : task.results) result_.uses[result].writers.push_back(id);
    for (const TaskId dependency : task.dependencies) result_.tasks[dependency].dependents.push_back(id);
    result_.tasks.push_back(std::move(task));
    return id;
  }

  void depend_on(Task& task, const Source& source) const {
    if (source.gate != kNoTask) task.dependencies.push_back(source.gate);
    if (source.buffer == kNoBuffer) return;
    for (const TaskId writer : result_.uses[source.buffer].writers) task.dependencies.push_back(writer);
  }

  BufferId add_buffer(const TensorType& type, Place place = {}) {
    result_.buffers.push_back({type, place});
    result_.uses.emplace_back();
    return static_cast<BufferId>(result_.buffers.size() - 1);
  }

  Source whole(BufferId buffer) const {
    const TensorType& type = result_.buffers[buffer].type;
    return {.opcode = Opcode::Load, .dtype = type.dtype, .buffer = buffer, .view = dense_view(type.shape)};
  }

  void place_source(ValueId value, Place place) { sources_[value] = whole(add_buffer(graph_.type(value), place)); }

  const Graph& graph_;
  const Target& target_;
  ValueMap<Source> sources_;
  ValueMap<BufferId> copies_;
  const Node* node_ = nullptr;
  TaskGraph result_;
};

}  // namespace

bool covers(const View& view, const Buffer& buffer) {
  return view.offset == 0 && view.shape.element_count() == buffer.type.shape.element_count() && view.is_contiguous();
}

TaskGraph make_tasks(const Graph& graph, const Target& target) { return TaskBuilder(graph, target).build(); }

}  // namespace cotan
