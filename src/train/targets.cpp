#include "train/targets.h"

#include <cmath>
#include <utility>

#include "ir/graph_state.h"
#include "ir/node.h"

namespace cotan {
namespace {

constexpr int64_t kElementsAtOnce = 1 << 16;  // so that data which is mapped need not fit in memory
constexpr int64_t kFewestTellingLabels = 4;   // fewer may equal their tokens by chance
constexpr double kMostCopied = 0.92;          // a masked language model's labels repeat 85 to 88% of its tokens

/// Calls `visit(begin, end)` for runs of the elements, each a whole number of groups.
template <class Visit>
void in_runs(int64_t count, int64_t group, Visit visit) {
  const int64_t step = std::max<int64_t>(kElementsAtOnce / group, 1) * group;
  for (int64_t begin = 0; begin < count; begin += step) visit(begin, std::min(begin + step, count));
}

std::vector<double> elements(const Tensor& tensor, int64_t begin, int64_t end) {
  return tensor.reshape({tensor.element_count()}).rows(begin, end).to_vector<double>();
}

/// What is wrong with the element, or nothing. NaN is left to the step, which skips such a batch.
std::string fault_of(const TargetRule& rule, std::span<const double> values, int64_t at) {
  const double value = values[at];
  if (rule.kind == TargetRule::Labels) {
    if (value == rule.ignore_index || (value >= 0 && value < rule.classes && value == std::floor(value))) return {};
    return fmt::format("takes labels from 0 to {}, or {} for none, so {} is out of range{}", rule.classes - 1,
                       rule.ignore_index, value, value >= rule.classes ? kForOtherOutputs : "");
  }
  if (value < 0 || value > 1) {
    return fmt::format("takes {} from 0 to 1, not {}",
                       rule.kind == TargetRule::Probability ? "targets" : "probabilities", static_cast<float>(value));
  }
  if (rule.kind == TargetRule::Probability || at / rule.stride % rule.classes > 0) return {};
  double total = 0;
  for (int64_t place = 0; place < rule.classes; ++place) total += values[at + place * rule.stride];
  if (total == 0 || !(std::abs(total - 1) > kDistributionTolerance)) return {};
  return fmt::format(
      "takes probabilities that add up to 1 over the {} classes, not to {:.3g}. For several labels at once use bce, "
      "and for classes on another axis, class_axis (--class-axis)",
      rule.classes, total);
}

void check_values(const TargetRule& rule, const Tensor& targets) {
  const int64_t count = targets.element_count();
  const int64_t group = rule.kind == TargetRule::Distribution ? rule.classes * rule.stride : 1;
  if (count == 0 || count % group != 0) return;  // the step will refuse the shape
  const int64_t row_size = targets.shape().rank() > 0 ? count / targets.shape()[0] : 1;
  in_runs(count, group, [&](int64_t begin, int64_t end) {
    const std::vector<double> values = elements(targets, begin, end);
    for (int64_t at = 0; at < end - begin; ++at) {
      const std::string fault = fault_of(rule, values, at);
      require(fault.empty(), "row {} of \"{}\": {} {}", (begin + at) / row_size, rule.target, rule.loss, fault);
    }
  });
}

/// How the labels that count stand to the tokens.
struct Likeness {
  int64_t counted = 0, same = 0, next = 0;
  int64_t differing_inside = 0;  ///< Before the last label of a sequence, which may be an end mark on the padding.

  void add_sequence(const TargetRule& rule, const double* labels, const double* tokens) {
    bool has_later = false;
    for (int64_t position = rule.length; position-- > 0;) {
      const double label = labels[position * rule.stride], token = tokens[position * rule.stride];
      if (label == rule.ignore_index) continue;
      ++counted;
      same += label == token;
      next += position + 1 < rule.length ? label == tokens[(position + 1) * rule.stride] : label != token;
      differing_inside += std::exchange(has_later, true) && label != token;
    }
  }
};

/// Nothing if there are too few labels to tell.
std::optional<bool> needs_shift(const TargetRule& rule, const Tensor& labels, const Tensor& tokens) {
  const int64_t count = labels.element_count(), group = rule.length * rule.stride;
  if (count != tokens.element_count() || count % group != 0) return std::nullopt;
  Likeness found;
  in_runs(count, group, [&](int64_t begin, int64_t end) {
    const std::vector<double> wanted = elements(labels, begin, end), given = elements(tokens, begin, end);
    for (int64_t first = 0; first < end - begin; first += group) {
      for (int64_t at = first; at < first + rule.stride; ++at) found.add_sequence(rule, &wanted[at], &given[at]);
    }
  });
  if (found.counted < kFewestTellingLabels) return std::nullopt;
  if (found.differing_inside == 0 && 2 * found.same > found.counted) return true;
  if (rule.shifts_by_default) return found.next <= found.same || 2 * found.next <= found.counted;
  require(found.same <= kMostCopied * found.counted,
          "{}: {} of the {} labels in \"{}\" repeat \"{}\", so the model would learn to copy; say with shift (--shift) "
          "whether each position predicts the next label",
          rule.loss, found.same, found.counted, rule.target, rule.tokens);
  return false;
}

}  // namespace

std::vector<TargetRule> target_rules(const Graph& graph) {
  std::vector<TargetRule> rules;
  for (const std::any& annotation : state_of(graph).annotations) {
    if (const auto* rule = std::any_cast<TargetRule>(&annotation)) rules.push_back(*rule);
  }
  return rules;
}

std::optional<bool> TargetReview::review(const std::vector<TargetRule>& rules, const Feeds& data, Extent extent) {
  const auto entry = [&](const std::string& name) {
    const auto found = std::ranges::find(data, name, &Feed::name);
    return found == data.end() ? Tensor() : found->value.tensor;
  };
  std::optional<bool> shifts;
  for (const TargetRule& rule : rules) {
    const Tensor targets = entry(rule.target);
    if (!targets) continue;
    const bool is_quick = rule.kind != TargetRule::Labels && targets.device() == Device::Cpu &&
                          targets.element_count() <= kElementsAtOnce;
    if (extent == Everything || is_quick) check_values(rule, targets);
    if (const Tensor tokens = entry(rule.tokens)) shifts = review_shift(rule, targets, tokens, extent);
  }
  return shifts;
}

/// Once the data has been seen to need nothing but the default, chance cannot change that.
std::optional<bool> TargetReview::review_shift(const TargetRule& rule, const Tensor& labels, const Tensor& tokens,
                                               Extent extent) {
  const bool would_wait = extent == Quick && (labels.device() != Device::Cpu || tokens.device() != Device::Cpu);
  if (shifts_ == rule.shifts_by_default || (shifts_ && would_wait)) return std::nullopt;
  const std::optional<bool> needed = needs_shift(rule, labels.to(Device::Cpu), tokens.to(Device::Cpu));
  if (!shifts_) return shifts_ = needed;
  require(needed.value_or(*shifts_) == *shifts_,
          "{}: in earlier data the labels \"{}\" were the tokens of \"{}\"{}, but here they are not; say with shift "
          "(--shift) whether each position predicts the next label",
          rule.loss, rule.target, rule.tokens, *shifts_ ? "" : " already shifted");
  return std::nullopt;
}

}  // namespace cotan
