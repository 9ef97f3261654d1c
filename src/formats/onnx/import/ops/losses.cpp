// Importers for the classification losses, and the log-softmax that they are made of.
#include "formats/onnx/import/ops/losses.h"

#include "transforms/raise_matchers.h"

namespace cotan::onnx {
namespace {

constexpr ReduceOptions kKeepDims{.keep_dims = true};

Value less_largest(const Value& x, int64_t axis) {
  return widen(x) - stop_gradient(reduce_max(widen(x), {axis}, kKeepDims));
}

/// `loss` is -log p of a class. If that is small, the class has the one largest logit and the loss is log(1 + rest), in
/// which the 1 swallows the rest's digits. This puts them back, and leaves the derivative alone.
Value refine(const Value& loss, const Value& shifted, int64_t axis) {
  constexpr double kSmall = 0.5;  // below log 2
  const Value rest = sum(where(equal(shifted, 0), 0, exp(shifted)), {axis}, kKeepDims);
  return loss + stop_gradient(where(loss < kSmall, reshape_like(log1p(rest), loss) - loss, 0));
}

int64_t ignored_label(const Call& op) { return op.integer("ignore_index", INT64_MIN); }

/// Weighs the loss of each label by its class, and reduces. A mean divides by the weights of the labels that count.
Value reduce_losses(const Call& op, const Value& losses) {
  const Value labels = cast(op[1], DType::I64), counts = not_equal(labels, ignored_label(op));
  // Neither the sum of the losses nor their count need fit 16 bits.
  const Value wide = widen(losses);
  const Value weights = op.has_input(2) ? where(counts, widen(gather(op.of_rank(2, 1), where(counts, labels, 0))), 0)
                                        : cast(counts, wide.dtype());
  const Value weighted = where(counts, wide * weights, 0);
  const size_t reduction = op.choice("reduction", {"mean", "sum", "none"});
  if (reduction == 2) return cast(weighted, op[0].dtype());
  return cast(reduction == 1 ? sum(weighted) : sum(weighted) / sum(weights), op[0].dtype());
}

Value negative_log_likelihood(const Call& op) {
  const Value labels = cast(op[1], DType::I64), counts = not_equal(labels, ignored_label(op));
  // Labels never wrap, so a negative one is sent out of range.
  const Value positions = where(counts, where(labels < 0, op[0].shape()[1], labels), 0);
  return reduce_losses(op, -squeeze(gather_along(op[0], unsqueeze(positions, {1}), 1), {1}));
}

Values cross_entropy(const Call& op) {
  const Value losses = softmax_cross_entropy_with_logits(move_axis(op[0], 1, -1), op[1], {ignored_label(op)});
  return {reduce_losses(op, refine(widen(losses), less_largest(op[0], 1), 1)),
          op.wants_output(1) ? precise_log_softmax(op[0], 1) : Value()};
}

constexpr Importer kImporters[] = {
    {"NegativeLogLikelihoodLoss", negative_log_likelihood, "x labels weights", "ignore_index reduction"},
    {"SoftmaxCrossEntropyLoss", cross_entropy, "x labels weights", "ignore_index reduction"},
};

}  // namespace

Value precise_log_softmax(const Value& x, int64_t axis) {
  const Value shifted = less_largest(x, axis);
  return cast(shifted - refine(log(sum(exp(shifted), {axis}, kKeepDims)), shifted, axis), x.dtype());
}

Value precise_log(const Value& x) {
  if (!is(x, OpKind::ReduceSum) || !is(operand(x), OpKind::Exp) || !is(operand(operand(x)), OpKind::Sub)) return log(x);
  const Value shifted = operand(operand(x)), largest = skip(OpKind::Broadcast, operand(shifted, 1));
  const Ints& axes = attributes<AxesAttributes>(x.node()).axes;
  const bool is_shifted_to_zero = is(largest, OpKind::ReduceMax) && is_same(operand(largest), operand(shifted, 0)) &&
                                  attributes<AxesAttributes>(largest.node()).axes == axes;
  return is_shifted_to_zero && axes.size() == 1 ? refine(log(x), shifted, axes[0]) : log(x);
}

Importers loss_importers() { return kImporters; }

}  // namespace cotan::onnx
