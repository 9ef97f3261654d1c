// Writes the builders' noted calls as the one op that each stands for, which needs no sizes.
#include "formats/onnx/export/standard_ops.h"

namespace cotan::onnx {
namespace {

Written write_noted_slice(const Export& op, int64_t axis) {
  const auto bound = [&](std::optional<int64_t> Range::* which, int64_t absent) {
    return op.series([&](const Value& value) { return (find_call(value)->range.*which).value_or(absent); });
  };
  const Series starts = bound(&Range::start, 0), stops = bound(&Range::stop, INT64_MAX);
  const int64_t step = find_call(op.value[0])->range.step;
  const Series lengths = series_of(op.operand_shapes(0), axis);
  if (!is_constant(starts) || !is_constant(stops)) {
    if (lengths == series_of(shapes_of(op.value), axis)) return *op.operands[0];
    return op.result(write_slice(op, op.full(0), {axis}, {starts}, {stops}, {step}));
  }
  if (starts[0] == 0 && stops[0] == INT64_MAX && step == 1) return *op.operands[0];
  if (op.out.opset() < 10 && step == 1) {
    return op.result(op.out.add(
        "Slice", {op.full(0)},
        {list_attribute("starts", {starts[0]}), list_attribute("ends", {stops[0]}), list_attribute("axes", {axis})}));
  }
  op.out.need_opset(10, "Slice");
  return op.result(op.out.add("Slice", {op.full(0), op.out.integers({starts[0]}), op.out.integers({stops[0]}),
                                        op.out.integers({axis}), op.out.integers({step})}));
}

}  // namespace

std::vector<Sampled> operands_of_call(const Sampled& value) {
  const BuilderCall* first = find_call(value[0]);
  if (!first) return {};
  std::vector<Sampled> operands(first->like ? 2 : 1);
  for (const Value& each : value) {
    const BuilderCall* call = find_call(each);
    if (!call || call->kind != first->kind || call->axes != first->axes || call->range.step != first->range.step ||
        each.rank() != value[0].rank()) {
      return {};
    }
    operands[0].push_back(each.graph().value(call->operand));
    if (call->like) operands[1].push_back(each.graph().value(*call->like));
  }
  return operands;
}

Written write_call(const Export& op) {
  const BuilderCall& call = *find_call(op.value[0]);
  switch (call.kind) {
    case BuilderCall::Kind::Mean: {
      const bool keeps_axes = op.operand_type(0).shape.rank() == op.value[0].rank();
      return write_over_axes(op, "ReduceMean", call.axes, {integer_attribute("keepdims", keeps_axes)});
    }
    case BuilderCall::Kind::Squeeze: return write_over_axes(op, "Squeeze", call.axes);
    case BuilderCall::Kind::Unsqueeze: return write_over_axes(op, "Unsqueeze", call.axes);
    case BuilderCall::Kind::LastAsManyAs: {
      op.out.need_opset(10, "Slice");
      const std::string start = op.out.add("Neg", {op.sizes.size_of(op.full(1), call.axes[1])});
      return op.result(
          op.out.add("Slice", {op.full(0), start, op.out.integers({INT64_MAX}), op.out.integers({call.axes[0]})}));
    }
    case BuilderCall::Kind::Slice: break;
  }
  return write_noted_slice(op, call.axes[0]);
}

}  // namespace cotan::onnx
