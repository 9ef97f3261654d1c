// Drawing a token from logits.
#include "ops/sampling.h"

#include <cmath>

#include "ops/family.h"

namespace cotan {
namespace {

constexpr ReduceOptions kKeep{.keep_dims = true};

Types infer_sample(const Node& /*node*/, const Types& operands, const Check& check) {
  check_count(operands, 2, check);
  const TensorType& logits = operands[0];
  check.is_float(logits);
  check(logits.shape.rank() == 2 && logits.shape[1] > 0, "the logits must be [rows,tokens], but are {}", logits.shape);
  check.is_float(operands[1]);
  check.has_type(operands[1], {{logits.shape[0], kSampleSettings}, operands[1].dtype}, "the settings");
  return {{{logits.shape[0]}, DType::I32}};
}

Values decompose_sample(const Application& op) {
  const Value logits = widen(op[0]), largest = reduce_max(logits, {1}, kKeep);
  const auto setting = [&](SampleSetting which) { return cast(slice(op[1], 1, {which, which + 1}), logits.dtype()); };
  const Value is_greedy = setting(kTemperature) <= 0, temperature = where(is_greedy, 1, setting(kTemperature));
  const auto weights_from = [&](const Value& some, const Value& least) {
    return where(some >= least, exp((some - largest) / temperature), 0);
  };

  // Each limit comes to a least logit.
  const Value sorted = sort(logits, {.descending = true}), rank = op.graph.iota({1, logits.shape()[1]}, 1, DType::I32);
  const auto least_of = [&](const Value& kept) { return reduce_min(where(kept, sorted, largest), {1}, kKeep); };
  const Value by_count = least_of((setting(kTopK) <= 0) | (cast(rank, logits.dtype()) < setting(kTopK)));
  const Value left = weights_from(sorted, by_count), likelier = cumsum(left) - left;
  const Value by_share = least_of((setting(kTopP) >= 1) | (likelier < setting(kTopP) * sum(left, {1}, kKeep)));
  const Value by_weight = least_of(left >= setting(kMinP));

  const Value weights = weights_from(logits, maximum(maximum(by_count, by_share), by_weight));
  const Value running = cumsum(weights), total = reduce_max(running, {1}, kKeep);
  // A draw that rounds up to the total takes the last token that adds to it.
  const Value passes = (weights > 0) & ((running > setting(kDraw) * total) | (running >= total));
  const Value token = where(is_greedy, argmax(logits, 1, kKeep), argmax(cast(passes, logits.dtype()), 1, kKeep));
  return {squeeze(where(is_finite(largest), cast(token, DType::I32), -1), {1})};
}

Values batch_sample(const Application& op, const Mapped& mapped, int64_t size) {
  return batch_into_samples(op, mapped, size, 2);
}

}  // namespace

Ops sampling_ops() {
  return {{.kind = OpKind::Sample,
           .name = "sample",
           .infer = infer_sample,
           .decompose = decompose_sample,
           .batch = batch_sample}};
}

Value sample(const Value& logits, const Value& settings) { return emit(OpKind::Sample, {logits, settings}); }

}  // namespace cotan
