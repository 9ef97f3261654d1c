// Softmax and cross-entropy, with their backward ops.
#include "ops/bad_index.h"
#include "ops/family.h"

namespace cotan {
namespace {

constexpr ReduceOptions kKeep{.keep_dims = true};

/// The largest element of each row. Subtracting it changes no probability, so it needs no derivative.
Value shift_of(const Value& x, int64_t axis) { return stop_gradient(reduce_max(x, {axis}, kKeep)); }
Value log_sum_exp(const Value& shifted, int64_t axis) { return log(sum(exp(shifted), {axis}, kKeep)); }

Values decompose_softmax(const Application& op) {
  const Value x = widen(op[0]), weights = exp(x - shift_of(x, -1));
  return {cast(weights / sum(weights, {-1}, kKeep), op.type().dtype)};
}

Values decompose_softmax_backward(const Application& op) {
  const Value y = widen(op[0]), dy = widen(op[1]);
  return {cast(y * (dy - sum(y * dy, {-1}, kKeep)), op.type().dtype)};
}

Types infer_cross_entropy(const Node& /*node*/, const Types& operands, const Check& check) {
  check_count(operands, 2, check);
  const TensorType& logits = operands[0];
  check.is_float(logits);
  check(logits.shape.rank() == 2 && logits.shape[1] > 0, "needs rows of logits, but was given {}", logits);
  const Shape rows{logits.shape[0]};
  check.has_type(operands[1], {rows, DType::I64}, "labels");
  const TensorType statistic{rows, accumulator_type(logits.dtype)};
  return {{rows, logits.dtype}, statistic, statistic};
}

Types infer_cross_entropy_backward(const Node& node, const Types& operands, const Check& check) {
  check_count(operands, 5, check);
  const Types forward = infer_cross_entropy(node, {operands[0], operands[1]}, check);
  check.has_type(operands[2], forward[1], "shift");
  check.has_type(operands[3], forward[2], "log_sum");
  check.has_type(operands[4], forward[0], "dy");
  return {operands[0]};
}

Value column(const Value& x) { return unsqueeze(x, {1}); }
Value is_ignored(const Application& op) {
  return equal(column(op[1]), op.attributes<CrossEntropyAttributes>().ignore_index);
}

/// Each row's entry at its label. This is also what refuses a label out of range.
Value at_label(const Application& op, const Value& rows) {
  const Value labels = where(is_ignored(op), 0, column(op[1]));
  return emit(OpKind::Gather, {rows, labels}, make_attributes(IndexAttributes{.axis = 1, .wraps = false}));
}

Values decompose_cross_entropy(const Application& op) {
  const Value logits = widen(op[0]), shift = shift_of(logits, 1), log_sum = log_sum_exp(logits - shift, 1);
  const Value loss = where(is_ignored(op), 0, log_sum - (widen(at_label(op, op[0])) - shift));
  return {flatten(cast(loss, op.type().dtype)), flatten(shift), flatten(log_sum)};
}

Values decompose_cross_entropy_backward(const Application& op) {
  const Value probabilities = exp(widen(op[0]) - column(op[2]) - column(op[3]));
  const Value classes = op.graph.iota(op[0].shape(), 1);
  const Value target = cast(equal(classes, at_label(op, classes)), probabilities.dtype());
  return {cast(where(is_ignored(op), 0, (probabilities - target) * column(widen(op[4]))), op.type().dtype)};
}

Values cross_entropy_cotangents(const Application& op, const Value& dy) {
  const Values operands{op[0], op[1], op.results[1], op.results[2], dy};
  return {emit(OpKind::SoftmaxCrossEntropyBackward, operands, op.node.attributes), {}};
}

Values batch_rows(const Application& op, const Mapped& mapped, int64_t size) {
  return batch_into_samples(op, mapped, size, mapped.size());
}

Value whole_labels(const Value& labels, const Check& check) {
  if (!is_float(labels.dtype())) return cast(as_indices(labels, check), DType::I64);
  return where(equal(floor(labels), labels) & is_finite(labels), cast(labels, DType::I64), kFractionalLabel);
}

/// The forward node, on flat rows.
Application emit_cross_entropy(const Value& logits, const Value& labels, CrossEntropyOptions options) {
  const Check check("softmax_cross_entropy", logits);
  const Shape& shape = logits.shape();
  check(shape.rank() > 0 && labels.shape() == Shape(std::span(shape.begin(), shape.end() - 1)),
        "logits {} need a label for each row, but labels are {}", shape, labels.shape());
  const int64_t rows = labels.shape().element_count();
  const Values operands{reshape_to(logits, {rows, shape[-1]}), reshape_to(whole_labels(labels, check), {rows})};
  const Values results =
      emit_all(OpKind::SoftmaxCrossEntropy, operands, make_attributes(CrossEntropyAttributes{options.ignore_index}));
  return {logits.graph(), results[0].node(), operands, results};
}

}  // namespace

std::string describe(const CrossEntropyAttributes& loss) { return fmt::format("ignore_index={}", loss.ignore_index); }

Ops softmax_ops() {
  return {
      {.kind = OpKind::Softmax,
       .name = "softmax",
       .infer = infer_same_floats,
       .decompose = decompose_softmax,
       .backward = [](const Application& op,
                      const Value& dy) { return emit_all(OpKind::SoftmaxBackward, {op.results[0], dy}); },
       .batch = batch_leading},
      {.kind = OpKind::SoftmaxBackward,
       .name = "softmax_backward",
       .is_backward = true,
       .infer = infer_same_floats,
       .decompose = decompose_softmax_backward,
       .batch = batch_leading},
      {.kind = OpKind::SoftmaxCrossEntropy,
       .name = "softmax_cross_entropy",
       .infer = infer_cross_entropy,
       .decompose = decompose_cross_entropy,
       .backward = cross_entropy_cotangents,
       .batch = batch_rows},
      {.kind = OpKind::SoftmaxCrossEntropyBackward,
       .name = "softmax_cross_entropy_backward",
       .is_backward = true,
       .infer = infer_cross_entropy_backward,
       .decompose = decompose_cross_entropy_backward,
       .batch = batch_rows},
  };
}

Value softmax(const Value& x, int64_t axis) {
  axis = Check("softmax", x).axis(axis, x.rank());
  return move_axis(emit(OpKind::Softmax, {move_axis(x, axis, -1)}), -1, axis);
}

Value log_softmax(const Value& x, int64_t axis) {
  const Check check("log_softmax", x);
  check.is_float(x.type());
  axis = check.axis(axis, x.rank());
  const Value wide = widen(x), shifted = wide - shift_of(wide, axis);
  return cast(shifted - log_sum_exp(shifted, axis), x.dtype());
}

Value softmax_cross_entropy_with_logits(const Value& logits, const Value& labels, CrossEntropyOptions options) {
  return reshape_like(emit_cross_entropy(logits, labels, options).results[0], labels);
}

Value softmax_cross_entropy_backward(const Value& logits, const Value& labels, const Value& dy,
                                     CrossEntropyOptions options) {
  const Application forward = emit_cross_entropy(logits, labels, options);
  Check("softmax_cross_entropy_backward", dy).has_type(dy.type(), {labels.shape(), logits.dtype()}, "dy");
  return reshape_like(cross_entropy_cotangents(forward, flatten(dy))[0], logits);
}

}  // namespace cotan
