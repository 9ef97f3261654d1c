// Importers for the classification losses.
#include "formats/onnx/import/call.h"

namespace cotan::onnx {
namespace {

int64_t ignored_label(const Call& op) { return op.integer("ignore_index", INT64_MIN); }

/// Weighs the loss of each label by its class, and reduces. A mean divides by the weights of the labels that count.
Value reduce_losses(const Call& op, const Value& losses) {
  const Value labels = cast(op[1], DType::I64), counts = not_equal(labels, ignored_label(op));
  const Value weights = op.has_input(2) ? where(counts, gather(op.of_rank(2, 1), where(counts, labels, 0)), 0)
                                        : cast(counts, losses.dtype());
  Value weighted = op.has_input(2) ? losses * weights : losses;
  const size_t reduction = op.choice("reduction", {"mean", "sum", "none"});
  if (reduction == 2) return weighted;
  return reduction == 1 ? sum(weighted) : sum(weighted) / sum(weights);
}

Value negative_log_likelihood(const Call& op) {
  const Value labels = cast(op[1], DType::I64), counts = not_equal(labels, ignored_label(op));
  // Labels never wrap, so a negative one is sent out of range.
  const Value positions = where(counts, where(labels < 0, op[0].shape()[1], labels), 0);
  return reduce_losses(op, where(counts, -squeeze(gather_along(op[0], unsqueeze(positions, {1}), 1), {1}), 0));
}

Values cross_entropy(const Call& op) {
  const Value losses = softmax_cross_entropy_with_logits(move_axis(op[0], 1, -1), op[1], {ignored_label(op)});
  return {reduce_losses(op, losses), op.wants_output(1) ? log_softmax(op[0], 1) : Value()};
}

constexpr Importer kImporters[] = {
    {"NegativeLogLikelihoodLoss", negative_log_likelihood, "x labels weights", "ignore_index reduction"},
    {"SoftmaxCrossEntropyLoss", cross_entropy, "x labels weights", "ignore_index reduction"},
};

}  // namespace

Importers loss_importers() { return kImporters; }

}  // namespace cotan::onnx
