#include "train/prediction.h"

#include <numbers>

#include "ops/building.h"
#include "train/output_layer.h"
#include "train/output_range.h"

namespace cotan {
namespace {

constexpr const char* kSayScores =
    "say with scores (--scores) whether it holds logits, probabilities or their logarithms";

OutputRange settle_range(const Value& output, std::optional<Scores> scores, std::string_view loss) {
  if (scores == Scores::Logits) return {OutputRange::Free};
  if (scores == Scores::LogProbabilities) return {OutputRange::Logarithm};
  if (scores == Scores::Probabilities) return {OutputRange::Probability};
  try {
    return range_of(output);
  } catch (const Error& error) {
    fail(error.kind(), "{}: the range of the model's output cannot be found ({}); {}", loss, error.what(), kSayScores);
  }
}

/// The floor keeps the derivative, 1 / p, within the type that the model computes in.
Value log_of_probability(const Value& probability, DType computed_in) {
  return log(maximum(probability, computed_in == DType::F16 ? 0x1p-14 : 0x1p-100));
}

BinaryScores from_logits(const Value& logits, const Value& truth) {
  return {softplus(logits) - logits * truth, logits > 0};
}

BinaryScores from_logarithms(const Value& yes, const Value& no, const Value& truth) {
  return {-(truth * yes + (1 - truth) * no), yes > -std::numbers::ln2};
}

BinaryScores from_log_probability(const Value& yes, const Value& truth, DType computed_in) {
  constexpr double kLowest = -1e4;  // times a target of 0, minus infinity would be NaN
  return from_logarithms(maximum(yes, kLowest), log_of_probability(-expm1(yes), computed_in), truth);
}

}  // namespace

ClassScores class_scores(const Value& output, const CrossEntropyLossOptions& options, std::string_view loss) {
  std::optional<int64_t> axis;
  if (options.class_axis) axis = Check(loss, "").axis(*options.class_axis, output.rank());
  // Where the logits are at hand, they stay exact at probabilities that round to 0.
  const Logits before = options.scores == Scores::Logits ? Logits{output} : logits_of(output);
  if (before.activation == FinalActivation::Sigmoid) return {log_sigmoid(widen(before.value)), false, axis};
  if (before.class_axis && axis.value_or(*before.class_axis) == before.class_axis) {
    return {widen(before.value), false, before.class_axis};
  }

  const OutputRange range = settle_range(output, options.scores, loss);
  if (!axis) axis = range.class_axis;
  if (range.kind != OutputRange::Probability) return {widen(output), false, axis};
  require(range.scale == 1 || range.class_axis, "{}: the model's output lies between 0 and {:.3g}; {}", loss,
          range.scale, kSayScores);
  return {log_of_probability(widen(output), output.dtype()), range.adds_up_to_one && axis == range.class_axis, axis};
}

BinaryScores binary_scores(const Value& output, const Value& truth, std::optional<Scores> scores) {
  const DType dtype = output.dtype();
  const Logits before = scores == Scores::Logits ? Logits{output} : logits_of(output);
  if (before.activation == FinalActivation::Sigmoid) return from_logits(widen(before.value), truth);
  if (before.class_axis)
    return from_log_probability(log_softmax(widen(before.value), *before.class_axis), truth, dtype);

  const OutputRange range = settle_range(output, scores, "bce");
  if (range.kind == OutputRange::Free) return from_logits(widen(output), truth);
  if (range.kind == OutputRange::Logarithm) return from_log_probability(widen(output), truth, dtype);
  const Value probability = widen(output) / range.scale;
  return from_logarithms(log_of_probability(probability, dtype), log_of_probability(1 - probability, dtype), truth);
}

}  // namespace cotan
