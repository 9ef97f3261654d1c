// Whatever is added here is an identity, so a wrong guess can only make the samples seem unlike further on.
#include "formats/onnx/export/alignment.h"

#include "ops/op.h"

namespace cotan::onnx {
namespace {

Value operand(const Value& value) { return value.graph().value(value.node().operands[0]); }

/// `value` as a sum over the axes of `model`. A gradient leaves out of its sums the axes that have size 1.
Value as_sum(const Value& value, const Node& model) {
  const Ints& axes = attributes<AxesAttributes>(model).axes;
  if (std::ranges::any_of(axes, [&](int64_t axis) { return value.shape()[axis] != 1; })) return value;
  const Node& node = value.node();
  if (node.kind == OpKind::ReduceSum && node.attributes->text == model.attributes->text) return value;
  const bool is_part =
      node.kind == OpKind::ReduceSum && std::ranges::includes(axes, attributes<AxesAttributes>(node).axes);
  return emit(OpKind::ReduceSum, {is_part ? operand(value) : value}, model.attributes);
}

Value like(const Value& value, const Value& model) {
  const OpKind kind = model.node().kind;
  if (value.type().dtype != model.dtype() || value.rank() != model.rank()) return value;
  if (kind == OpKind::ReduceSum) return as_sum(value, model.node());
  const bool has_it = value.node().kind == kind && operand(value).rank() == operand(model).rank();
  return has_it || operand(model).rank() != model.rank() ? value : emit(kind, {value}, nullptr, {value.type()});
}

}  // namespace

bool is_made_up(const Value& value) {
  return value.node().kind >= OpKind::Constant && value.node().kind <= OpKind::Iota;
}

Sampled aligned(Sampled value) {
  const OpKind kind = value[0].node().kind;
  if (kind != OpKind::Broadcast && kind != OpKind::Reshape && kind != OpKind::ReduceSum) return value;
  for (Value& each : std::span(value).subspan(1)) each = like(each, value[0]);
  return value;
}

std::vector<Sampled> operands_of(const Sampled& value) {
  const Node& first = value[0].node();
  require_alike(value, [&](const Value& each) {
    const Node& node = each.node();
    const bool is_same_op = node.kind == first.kind || (is_made_up(each) && is_made_up(value[0]));
    const bool is_same_source = first.kind > OpKind::Parameter || node.name == first.name.text();
    return is_same_op && is_same_source && node.operands.size() == first.operands.size() &&
           each.id().result == value[0].id().result && each.rank() == value[0].rank() &&
           each.dtype() == value[0].dtype();
  });
  std::vector<Sampled> operands(first.operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    for (const Value& each : value) operands[i].push_back(each.graph().value(each.node().operands[i]));
  }
  return operands;
}

}  // namespace cotan::onnx
