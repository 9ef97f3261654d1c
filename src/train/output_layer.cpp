#include "train/output_layer.h"

#include "ir/elements.h"
#include "ops/building.h"
#include "ops/rewrite.h"
#include "transforms/loops/reach.h"
#include "transforms/raise_integers.h"
#include "transforms/raise_matchers.h"

namespace cotan {
namespace {

bool only_rearranges(const Node& node) {
  return op_of(node).op_class == OpClass::View || (node.kind == OpKind::Cast && is_float(node.results[0].dtype));
}

Value behind_views(Value value) {
  while (only_rearranges(value.node())) value = operand(value);
  return value;
}

/// What a difference subtracts, without the correction of its rounding that an imported log-softmax adds.
Value subtrahend(const Value& difference) {
  const Value term = behind_views(operand(difference, 1));
  const bool is_corrected = term.node().kind == OpKind::Add && operand(term, 1).node().kind == OpKind::StopGradient;
  return is_corrected ? operand(term) : term;
}

/// The x of a log-softmax, which is (x - max(x)) - log(sum(exp(x - max(x)))). Null for anything else.
Value log_softmax_operand(const Value& value) {
  if (value.node().kind != OpKind::Sub) return {};
  Value term = subtrahend(value);
  for (const OpKind kind : {OpKind::Log, OpKind::ReduceSum, OpKind::Exp}) {
    term = behind_views(term);
    if (term.node().kind != kind) return {};
    term = operand(term);
  }
  return term.id() == value.node().operands[0] && term.node().kind == OpKind::Sub ? operand(term) : Value();
}

/// The logits that `value` is the activation of, in the shape of `value`.
Logits undo_activation(const Value& value) {
  if (value.node().kind == OpKind::Softmax) return {operand(value), FinalActivation::Softmax, value.rank() - 1};
  if (value.node().kind == OpKind::Sigmoid) return {operand(value), FinalActivation::Sigmoid};
  if (value.node().kind == OpKind::Log && operand(value).node().kind == OpKind::Softmax) {
    return {operand(operand(value)), FinalActivation::LogSoftmax, value.rank() - 1};
  }
  if (const Value x = log_softmax_operand(value)) {
    const Value total = behind_views(operand(subtrahend(value)));
    const int64_t axis = attributes<AxesAttributes>(total.node()).axes.back();
    return {x, FinalActivation::LogSoftmax, axis_after_reshape(operand(total).shape(), axis, x.shape())};
  }
  return {value};
}

/// Where an axis of a view's operand lies in the view, if it is still one whole axis.
std::optional<int64_t> axis_through(const Value& view, int64_t axis) {
  if (const auto* transpose = find_attributes<TransposeAttributes>(view.node()))
    return inverse_order(transpose->order)[axis];
  if (view.node().kind == OpKind::Reshape) return axis_after_reshape(operand(view).shape(), axis, view.shape());
  return view.shape()[axis] == operand(view).shape()[axis] ? std::optional(axis) : std::nullopt;
}

/// The next step back along the floats that stand beside a quantized layer's codes, or null. Rounding leaves a shift, a
/// clip and a division there, and the scale of a dynamic layer depends on the data.
Value twin_behind(const Value& value, bool is_quantized) {
  if (is(value, OpKind::StraightThrough)) return operand(value, 1);
  const bool is_scaled = is(value, OpKind::Mul) && is(behind_views(operand(value)), OpKind::StraightThrough);
  const bool is_rounding = is(value, OpKind::Sub) || is(value, OpKind::Div) || is_clamp(value);
  return is_scaled || (is_quantized && is_rounding) ? operand(value) : Value();
}

}  // namespace

std::optional<int64_t> axis_after_reshape(const Shape& from, int64_t axis, const Shape& to) {
  const AxisSplit before = split_at(from, axis);
  for (int64_t candidate = to.rank() - 1; candidate >= 0; --candidate) {
    const AxisSplit after = split_at(to, candidate);
    if (after.length == before.length && after.inner == before.inner) return candidate;
  }
  return std::nullopt;
}

std::vector<bool> nodes_with_gradient(const Value& value) {
  const Graph& graph = value.graph();
  std::vector<bool> reached(graph.nodes().size());
  ValueMap<bool> has_gradient(graph);
  reached[value.id().node] = has_gradient[value.id()] = is_float(value.dtype());
  for (uint32_t index = value.id().node + 1; index-- > 0;) {
    const Node& node = graph.nodes()[index];
    if (!reached[index] || node.kind == OpKind::StopGradient) continue;
    const Flags is_read = operands_reaching(node, flags_of_results(has_gradient, graph, index), Follow::Derivatives);
    for (size_t i = 0; i < is_read.size(); ++i) {
      const ValueId operand = node.operands[i];
      if (is_read[i] && is_float(graph.type(operand).dtype)) reached[operand.node] = has_gradient[operand] = true;
    }
  }
  return reached;
}

size_t first_trainable_output(const Values& outputs) {
  auto found = std::ranges::find_if(outputs, [](const Value& output) {
    const std::vector<bool> reached = nodes_with_gradient(output);
    return std::ranges::any_of(output.graph().params(), [&](const auto& param) { return reached[param.id.node]; });
  });
  if (found == outputs.end()) found = std::ranges::find_if(outputs, [](auto& out) { return is_float(out.dtype()); });
  return found == outputs.end() ? 0 : found - outputs.begin();
}

Logits logits_of(const Value& output) {
  Values views;
  Value inner = output;
  for (; only_rearranges(inner.node()); inner = operand(inner)) views.push_back(inner);
  Logits logits = undo_activation(inner);
  if (logits.activation == FinalActivation::None) return {output};
  for (auto view = views.rbegin(); view != views.rend(); ++view) {
    logits.value = copy_node({output.graph(), view->node(), {logits.value}})[0];
    if (logits.class_axis) logits.class_axis = axis_through(*view, *logits.class_axis);
  }
  // Some of a softmax's classes say nothing without the others.
  if (logits.activation != FinalActivation::Sigmoid && !logits.class_axis) return {output};
  return logits;
}

Value final_matmul(const Value& output) {
  const std::vector<bool> depends = input_dependent_nodes(output.graph());
  Value value = undo_activation(behind_views(output)).value;
  for (bool is_quantized = false;;) {
    value = behind_views(value);
    const Node& node = value.node();
    if (const Value twin = twin_behind(value, is_quantized)) {
      is_quantized = true;
      value = twin;
      continue;
    }
    if (!is_matrix_product(node) && node.kind != OpKind::Add && node.kind != OpKind::Mul) return {};
    const bool left = depends[node.operands[0].node];
    if (left == depends[node.operands[1].node]) return {};
    if (is_matrix_product(node)) return value;
    value = operand(value, left ? 0 : 1);
  }
}

}  // namespace cotan
