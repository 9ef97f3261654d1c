// The new scores travel in the old ones' shape, with 1 for the old classes and a last axis for their own. So no step
// needs to know how many classes there are, or whether the model kept an axis for a single one.
#include "train/score_path.h"

#include <set>

#include "ops/building.h"
#include "train/output_layer.h"
#include "transforms/raise_matchers.h"

namespace cotan {
namespace {

/// The nodes that `value` is computed from, and its own.
std::set<uint32_t> ancestry(const Value& value) {
  std::set<uint32_t> nodes = {value.id().node};
  for (auto node = nodes.end(); node != nodes.begin();) {
    for (const ValueId id : value.graph().nodes()[*--node].operands) nodes.insert(id.node);
  }
  return nodes;
}

bool stems_from(const Value& value, OpKind kind) {
  return std::ranges::any_of(ancestry(value), [&](uint32_t node) { return value.graph().nodes()[node].kind == kind; });
}

/// Whether the graph shows that the value is the same all along the axis.
bool is_uniform(const Value& value, std::optional<int64_t> axis) {
  if (!axis || value.shape()[*axis] == 1 || fill_value(value)) return true;
  const Node& node = value.node();
  if (node.kind == OpKind::Reshape) {
    const std::optional<int64_t> before = axis_after_reshape(value.shape(), *axis, operand(value).shape());
    return before && is_uniform(operand(value), before);
  }
  const OpClass op_class = op_of(node).op_class;
  if (node.kind != OpKind::Broadcast && op_class != OpClass::Elementwise && op_class != OpClass::Reduction)
    return false;
  return std::ranges::all_of(node.operands, [&](ValueId id) { return is_uniform(value.graph().value(id), axis); });
}

/// A bias or a temperature, where there is one class to tell it from a weight for each position.
bool is_learned_number(Value value) {
  while (op_of(value.node()).op_class == OpClass::View) value = operand(value);
  return value.shape().element_count() == 1 && stems_from(value, OpKind::Parameter);
}

bool is_sum(Value value) {
  while (value.node().kind == OpKind::Reshape || value.node().kind == OpKind::Cast) value = operand(value);
  return value.node().kind == OpKind::ReduceSum || value.node().kind == OpKind::WindowSum;
}

/// The shape that new scores have in place of `old`.
Shape travelling_shape(const Value& old, std::optional<int64_t> class_axis, int64_t classes) {
  Ints sizes = old.shape().to_vector();
  if (class_axis) sizes[*class_axis] = 1;
  sizes.push_back(classes);
  return sizes;
}

}  // namespace

std::optional<ScorePath> ScorePath::trace(const PlacedScores& layer, const Value& end,
                                          const std::vector<bool>& carries) {
  const std::vector<bool> depends = input_dependent_nodes(end.graph());
  const uint32_t first = layer.value.id().node;
  ScorePath path;
  path.layer_ = layer;
  path.end_ = end;
  path.steps_[first] = {};
  if (layer.value.shape()[layer.class_axis] > 1) path.steps_[first].class_axis = layer.class_axis;
  for (const uint32_t index : ancestry(end)) {
    const Value value = end.graph().value({index, 0});
    const auto is_on_path = [&](ValueId id) { return path.steps_.contains(id.node); };
    if (!carries[index] || std::ranges::none_of(value.node().operands, is_on_path)) continue;
    std::optional<Step> step = path.step_for(value, depends);
    if (!step) return std::nullopt;
    if (step->class_axis && value.shape()[*step->class_axis] == 1) step->class_axis.reset();
    path.steps_[index] = *step;
  }
  if (!path.holds_scores(end.id())) return std::nullopt;
  const auto is_bare_sum = [&](const auto& entry) {
    return entry.second.kind == Step::Repeated && is_sum(end.graph().value({entry.first, 0}));
  };
  path.chooses_otherwise_ |= !path.averages_ && std::ranges::any_of(path.steps_, is_bare_sum);
  return path;
}

bool ScorePath::holds_scores(ValueId id) const {
  const auto step = steps_.find(id.node);
  return step != steps_.end() && step->second.kind != Step::Summary;
}

std::optional<ScorePath::Step> ScorePath::step_for(const Value& value, const std::vector<bool>& depends) {
  const Node& node = value.node();
  const auto source = std::ranges::find_if(node.operands, [&](ValueId id) { return holds_scores(id); });
  if (source == node.operands.end()) return Step{Step::Summary};
  const Shape& from = value.graph().type(*source).shape;
  const std::optional<int64_t> axis = steps_.at(source->node).class_axis;
  const Step repeated{Step::Repeated, axis, source->node}, skipped{Step::Skipped, axis, source->node};
  const auto only_if = [](bool holds, const Step& step) { return holds ? std::optional(step) : std::nullopt; };

  if (op_of(node).op_class == OpClass::Elementwise) return arithmetic_step(value, repeated, depends);
  if (op_of(node).op_class == OpClass::Reduction) {
    const Ints& axes = attributes<AxesAttributes>(node).axes;
    if (axis && std::ranges::count(axes, *axis) > 0) return Step{Step::Summary};
    chooses_otherwise_ |= node.kind != OpKind::ReduceSum;
    return only_if(node.kind != OpKind::ReduceProd, repeated);
  }
  switch (node.kind) {
    case OpKind::Reshape: {
      if (!axis) return repeated;
      const std::optional<int64_t> after = axis_after_reshape(from, *axis, value.shape());
      return only_if(after.has_value(), {Step::Repeated, after, source->node});
    }
    case OpKind::Transpose:
      if (!axis) return repeated;
      return Step{Step::Repeated, inverse_order(attributes<TransposeAttributes>(node).order)[*axis], source->node};
    case OpKind::Slice:
      chooses_otherwise_ |= travelling_shape(value, axis, 1) != travelling_shape(operand(value), axis, 1);
      return repeated;
    case OpKind::Broadcast: return repeated;
    case OpKind::Gather: {
      const Value indices = operand(value, 1);
      const bool is_listed = !depends[indices.id().node];
      if (attributes<IndexAttributes>(node).axis == axis) return only_if(is_listed, skipped);
      chooses_otherwise_ = true;
      has_list_ |= is_listed && indices.shape().element_count() > 1;
      return only_if(is_uniform(indices, axis), repeated);
    }
    case OpKind::WindowSum:
    case OpKind::MaxPool:
      chooses_otherwise_ |= node.kind == OpKind::MaxPool;
      return only_if(!axis || axis == attributes<WindowAttributes>(node).channel_axis(), repeated);
    case OpKind::Softmax: return only_if(axis == value.rank() - 1, skipped);
    case OpKind::Relu:
    case OpKind::Activation:
    case OpKind::BatchNorm:
    case OpKind::StopGradient:
    case OpKind::Barrier: return skipped;
    default: return std::nullopt;
  }
}

std::optional<ScorePath::Step> ScorePath::arithmetic_step(const Value& value, Step step,
                                                          const std::vector<bool>& depends) {
  const Node& node = value.node();
  const Step skipped{Step::Skipped, step.class_axis, step.source};
  Values others;
  for (const ValueId id : node.operands) {
    if (!holds_scores(id)) others.push_back(value.graph().value(id));
  }
  if (node.operands.size() - others.size() > 1) {
    const auto lies_alike = [&](ValueId id) { return steps_.at(id.node).class_axis == step.class_axis; };
    const bool joins = node.kind == OpKind::Add || node.kind == OpKind::Max || node.kind == OpKind::Min;
    chooses_otherwise_ = true;
    return joins && std::ranges::all_of(node.operands, lies_alike) ? std::optional(step) : std::nullopt;
  }
  if (others.empty()) return node.kind == OpKind::Cast ? step : skipped;

  const Value& other = others[0];
  const bool reads_input = depends[other.id().node];
  if (steps_.contains(other.id().node)) return skipped;
  if (fill_value(other)) {
    const bool is_mean =
        (node.kind == OpKind::Mul || node.kind == OpKind::Div) && is_sum(value.graph().value({step.source, 0}));
    averages_ |= is_mean;
    return is_mean ? step : skipped;
  }
  if (!reads_input && is_learned_number(other)) return skipped;
  if (!std::ranges::all_of(others, [&](const Value& each) { return is_uniform(each, step.class_axis); })) {
    const bool is_for_old_classes = !reads_input || stems_from(other, OpKind::RandomBits);  // a bias, or dropout
    return is_for_old_classes ? std::optional(skipped) : std::nullopt;
  }
  weighs_positions_ = true;
  return step;
}

Value ScorePath::repeat(const Value& value, const Step& step, const std::map<uint32_t, Value>& repeated) const {
  const Node& node = value.node();
  const Value& x = repeated.at(step.source);
  const int64_t last = value.rank(), classes = x.shape()[-1];
  const std::optional<int64_t> class_axis = steps_.at(step.source).class_axis;
  const auto new_operand = [&](size_t index) {
    if (holds_scores(node.operands[index])) return repeated.at(node.operands[index].node);
    Value other = operand(value, index);
    if (class_axis && other.shape()[*class_axis] > 1) other = slice(other, *class_axis, {0, 1});
    return unsqueeze(other, {last});
  };
  switch (node.kind) {
    case OpKind::Reshape: return reshape_to(x, travelling_shape(value, step.class_axis, classes));
    case OpKind::Broadcast: return broadcast_to(x, travelling_shape(value, step.class_axis, classes));
    case OpKind::Cast: return cast(x, value.dtype());
    case OpKind::Gather: return gather_along(x, new_operand(1), attributes<IndexAttributes>(node).axis);
    case OpKind::Transpose: {
      Ints order = attributes<TransposeAttributes>(node).order;
      order.push_back(last);
      return transpose(x, order);
    }
    case OpKind::Slice: {
      const auto& range = attributes<SliceAttributes>(node);
      Value part = x;
      for (int64_t axis = 0; axis < last; ++axis) {
        const int64_t start = range.start[axis], stride = range.step[axis];
        if (axis != class_axis) part = slice(part, axis, {start, start + value.shape()[axis] * stride, stride});
      }
      return part;
    }
    case OpKind::WindowSum:
    case OpKind::MaxPool: {
      const int64_t channels = attributes<WindowAttributes>(node).channel_axis();
      const Value pooled = emit_all(node.kind, {move_axis(squeeze(x, {channels}), -1, channels)}, node.attributes)[0];
      return unsqueeze(move_axis(pooled, channels, -1), {channels});
    }
    default: break;
  }
  if (op_of(node).op_class == OpClass::Reduction) return emit(node.kind, {x}, node.attributes);
  const Shape shape = travelling_shape(value, step.class_axis, classes);
  const auto spread = [&](size_t index) { return broadcast_to(new_operand(index), shape); };
  if (node.kind == OpKind::Select) return emit(node.kind, {spread(0), spread(1), spread(2)});
  return emit(node.kind, {spread(0), spread(1)}, node.attributes);
}

int64_t ScorePath::classes() const {
  const std::optional<int64_t> axis = steps_.at(end_.id().node).class_axis;
  return axis ? end_.shape()[*axis] : 1;
}

std::optional<int64_t> ScorePath::class_axis_at_end() const {
  if (const std::optional<int64_t> axis = steps_.at(end_.id().node).class_axis) return axis;
  // A single class may have kept its axis.
  const int64_t axis = layer_.class_axis == layer_.value.rank() - 1 ? end_.rank() - 1 : layer_.class_axis;
  return axis > 0 && axis < end_.rank() && end_.shape()[axis] == 1 ? std::optional(axis) : std::nullopt;
}

PlacedScores ScorePath::follow(const Value& scores) const {
  std::map<uint32_t, Value> repeated;
  for (const auto& [index, step] : steps_) {
    const Value old = end_.graph().value({index, 0});
    if (repeated.empty()) {
      repeated[index] = reshape_to(scores, travelling_shape(old, step.class_axis, scores.shape()[-1]));
    } else if (step.kind != Step::Summary) {
      repeated[index] = step.kind == Step::Skipped ? repeated.at(step.source) : repeat(old, step, repeated);
    }
  }
  const Value& result = repeated.at(end_.id().node);
  if (const std::optional<int64_t> axis = class_axis_at_end())
    return {move_axis(squeeze(result, {*axis}), -1, *axis), *axis};
  const bool were_last = layer_.class_axis == layer_.value.rank() - 1;
  const int64_t axis = were_last ? end_.rank() : std::min<int64_t>(layer_.class_axis, end_.rank());
  return {move_axis(result, -1, axis), axis};
}

}  // namespace cotan
