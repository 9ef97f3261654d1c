// The loss for pairs of texts, in which the other pairs of a batch are each one's wrong answers.
#include <cmath>

#include "cotan/losses.h"
#include "ops/building.h"
#include "train/output_layer.h"

namespace cotan {
namespace {

constexpr double kLeastSquaredNorm = 1e-24;  // so that a row of zeros stays one

/// The output's rows at unit length, as [groups, group, width].
Value grouped_directions(const Values& outputs, int64_t group) {
  require(!outputs.empty(), "contrastive: the model has no output");
  const Value& output = outputs[first_trainable_output(outputs)];
  require(is_float(output.dtype()) && output.rank() == 2,
          "contrastive: the model's output is {}, but must be an embedding for each row, [rows, width]; pool it first",
          output.type());
  const int64_t rows = output.shape()[0], width = output.shape()[1];
  require(rows > 0 && rows % group == 0,
          "contrastive: the batch has {} rows, which are not whole groups of {}: an anchor, its match{}", rows, group,
          group > 2 ? ", and texts that do not match" : "");
  const Value x = reshape(widen(output), {rows / group, group, width});
  return x * unsqueeze(rsqrt(maximum(sum(x * x, {-1}), kLeastSquaredNorm)), {-1});
}

}  // namespace

/// The scores join every row to every other. Several workers find that out, and leave each batch whole.
Loss contrastive_loss(ContrastiveLossOptions options) {
  require(options.group >= 2, "contrastive: a group has 2 or more rows, an anchor and its match, not {}",
          options.group);
  require(options.scale > 0 && std::isfinite(options.scale), "contrastive: the scale must be above 0, not {}",
          options.scale);
  const auto terms = [options](Graph& graph, const Values& outputs) {
    const Value directions = grouped_directions(outputs, options.group);
    const int64_t groups = directions.shape()[0], width = directions.shape()[2], each = options.group - 1;
    const Value anchors = reshape(slice(directions, 1, {.stop = 1}), {groups, width});
    const Value candidates = reshape(slice(directions, 1, {.start = 1}), {groups * each, width});
    const Value scores = matmul(anchors, transpose(candidates)) * options.scale;
    const Value matches = graph.iota({groups}, 0, DType::I64) * each;
    return LossTerms{.sum = sum(softmax_cross_entropy_with_logits(scores, matches)),
                     .count = graph.full({}, groups, scores.dtype()),
                     .correct = sum(cast(equal(argmax(scores), matches), scores.dtype()))};
  };
  return {fmt::format("contrastive(group={}, scale={})", options.group, options.scale), terms};
}

}  // namespace cotan
