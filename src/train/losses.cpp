// The built-in losses.
#include "cotan/losses.h"

#include <cmath>

#include "ir/elements.h"
#include "ir/flat_numbers.h"
#include "ir/graph_state.h"
#include "ops/building.h"
#include "train/fused_output.h"
#include "train/output_layer.h"
#include "train/prediction.h"
#include "train/targets.h"
#include "transforms/index_checks.h"

namespace cotan {
namespace {

Value scalar_like(const Value& like, int64_t number) { return like.graph().full({}, number, like.dtype()); }

/// Null if the batch has no such entry, or only flat numbers.
const Shape* given_shape(const Graph& graph, const std::string& name) {
  if (const Graph::Input* input = find_input(graph, name)) return &graph.type(input->id).shape;
  const auto& arguments = state_of(graph).frames.back().arguments;
  const auto given = arguments.find(name);
  return given == arguments.end() || !has_shape(given->second) ? nullptr : &given->second.type.shape;
}

/// The entry of the batch in the type that it came in. Flat numbers take the `usual` shape.
Value declare_target(Graph& graph, const std::string& name, const TensorType& usual) {
  if (find_input(graph, name)) return graph.find(name);
  const auto& arguments = state_of(graph).frames.back().arguments;
  const auto given = arguments.find(name);
  if (given == arguments.end()) return graph.input(name, usual.shape, usual.dtype);
  const TensorType& type = given->second.type;
  if (!given->second.is_flat) return graph.input(name, type.shape, type.dtype);
  const DType floats = usual.dtype == DType::F64 ? DType::F64 : DType::F32;
  return graph.input(name, has_shape(given->second) ? type.shape : usual.shape,
                     is_float(type.dtype) ? floats : DType::I64);
}

void expect(Graph& graph, TargetRule rule) { state_of(graph).annotations.emplace_back(std::move(rule)); }

/// Targets that are on a device are not checked beforehand, so bad ones make the step one that is skipped.
Value sum_if_valid(const Value& losses, const Value& is_valid) { return sum(where(is_valid, losses, NAN)); }

Value prediction_of(const Values& outputs, std::string_view loss) {
  require(!outputs.empty(), "{}: the model has no output", loss);
  const Value& output = outputs[first_trainable_output(outputs)];
  require(is_float(output.dtype()), "{}: the model's first output is {}, which has no gradient, and no other has one",
          loss, output.type());
  return output;
}

Shape without_axis(const Shape& shape, int64_t axis) {
  Ints sizes = shape.to_vector();
  sizes.erase(sizes.begin() + axis);
  return sizes;
}

/// Axes of size 1 change nothing in the order of elements.
bool equal_but_for_ones(const Shape& a, const Shape& b) {
  Ints first = a.to_vector(), second = b.to_vector();
  std::erase(first, 1);
  std::erase(second, 1);
  return first == second;
}

/// How a target of another shape might come to suit the output.
const char* advice_for(const Shape& target, const Shape& output) {
  const bool is_by_row = output.rank() > 2 && target.rank() > 0 && target[0] == output[0] &&
                         (target.rank() == 1 || (target.rank() == 2 && (target[1] == 1 || target[1] == output[-1])));
  return is_by_row ? "; for one target a row, a new head must pool the positions (its option `pooling`, or --pool mean)"
                   : kForOtherOutputs;
}

/// A target for each element of the prediction. Broadcasting would compare every row with every other.
Value elementwise_target(const Value& prediction, const std::string& name, std::string_view loss) {
  const Value target = declare_target(prediction.graph(), name, prediction.type());
  const auto extends = [](const Shape& longer, const Shape& shorter) {
    return longer.rank() > 0 && longer[-1] == 1 && without_axis(longer, longer.rank() - 1) == shorter;
  };
  const Shape &given = target.shape(), &wanted = prediction.shape();
  require(given == wanted || extends(given, wanted) || extends(wanted, given),
          "{}: the target \"{}\" is {}, but the model's output is {}{}", loss, name, given, wanted,
          advice_for(given, wanted));
  return cast(reshape_like(target, prediction), prediction.dtype());
}

/// Of the axes that suit the target's shape: the channels, or else the last, or else the only one.
int64_t choose_class_axis(const Shape& output, const std::vector<AxisRole>& roles, const Shape* target,
                          std::string_view loss) {
  const bool any_suits = !target || equal_but_for_ones(*target, output);
  Ints suitable, channels;
  for (const int64_t axis : all_axes(output.rank())) {
    if (roles[axis] == AxisRole::Channel) channels.push_back(axis);
    if (output[axis] < 2 || (roles[axis] == AxisRole::Batch && output.rank() > 1)) continue;
    if (any_suits || equal_but_for_ones(*target, without_axis(output, axis))) suitable.push_back(axis);
  }
  const int64_t last = output.rank() - 1;
  if (suitable.empty()) return channels.empty() ? last : channels.back();  // for the message that follows
  Ints best = suitable;
  if (std::erase_if(best, [&](int64_t axis) { return roles[axis] != AxisRole::Channel; }) == suitable.size()) {
    // One channel and a target for each element is binary, whatever other axes there are.
    if (any_suits && !channels.empty()) return channels.back();
    best = suitable;
  }
  const bool is_image = output.rank() >= 4 && channels.empty();
  require(best.size() == 1 || (best.back() == last && !is_image),
          "{}: nothing shows which axis of {} has the classes; say it with class_axis (--class-axis)", loss, output);
  return best.back();
}

/// The input whose tokens a language model's labels may repeat, or an empty name.
std::string tokens_input(const Graph& graph, const Shape& labels, int64_t vocabulary) {
  const auto has_tokens = [&](const TensorType& type) { return is_integer(type.dtype) && type.shape == labels; };
  for (const char* name : {"decoder_input_ids", "input_ids"}) {
    if (const Graph::Input* input = find_input(graph, name)) return has_tokens(graph.type(input->id)) ? name : "";
  }
  for (const Node& node : graph.nodes()) {
    const std::optional<Lookup> lookup = lookup_of(graph, node);
    if (!lookup || node.kind == OpKind::Scatter || lookup->length != vocabulary) continue;
    const Node* indices = &graph.nodes()[lookup->indices.node];
    while (indices->kind == OpKind::Reshape || indices->kind == OpKind::Cast)
      indices = &graph.nodes()[indices->operands[0].node];
    if (indices->kind == OpKind::Input && has_tokens(indices->results[0])) return indices->name;
  }
  return {};
}

/// Cross-entropy, with the classes moved to the last axis.
class Classification {
 public:
  Classification(const Values& outputs, std::string target, const CrossEntropyLossOptions& options, const char* loss)
      : graph_(prediction_of(outputs, loss).graph()), target_(std::move(target)), options_(options), loss_(loss) {
    const Value output = prediction_of(outputs, loss);
    require(output.rank() > 0, "{}: the model's output is a scalar, and has no classes", loss);
    const ClassScores scores = class_scores(output, options, loss);
    output_ = output.shape();
    roles_ = roles_of(output);
    axis_ =
        scores.class_axis ? *scores.class_axis : choose_class_axis(output_, roles_, given_shape(graph_, target_), loss);
    require(output_[axis_] > 1,
            "{}: the model's output {} needs two or more classes; for one, use binary cross-entropy", loss, output_);
    roles_.erase(roles_.begin() + axis_);
    labels_ = without_axis(output_, axis_);
    logits_ = move_axis(scores.logits, axis_, -1);
    is_log_probability_ = scores.is_log_probability;
  }

  LossTerms against_target() const {
    const Value given = declare_target(graph_, target_, {labels_, DType::I64});
    if (equal_but_for_ones(given.shape(), output_)) return against_probabilities(reshape_to(given, output_));
    require(equal_but_for_ones(given.shape(), labels_),
            "{}: the target \"{}\" is {}, but the model's output {} needs labels {}{}", loss_, target_, given.shape(),
            output_, labels_, advice_for(given.shape(), output_));
    const bool is_sequence = labels_.rank() == 2 && labels_[position_axis()] > 1;
    require(is_sequence || options_.shift != true, "{}: the labels {} are not sequences, so they cannot be shifted",
            loss_, labels_);
    return against_labels(reshape_to(given, labels_), is_sequence, false);
  }

  LossTerms against_next_tokens() const {
    require(labels_.rank() == 2 && labels_[position_axis()] > 1,
            "{}: the model's output is {}, not [batch, two or more positions, vocabulary]", loss_, output_);
    return against_labels(per_token(target_), true, true);
  }

 private:
  int64_t position_axis() const { return roles_[1] == AxisRole::Batch ? 0 : 1; }

  Value per_token(const std::string& name) const {
    Value given = declare_target(graph_, name, {labels_, DType::I64});
    require(given.shape() == labels_, "{}: \"{}\" is {}, but the model's output {} needs {}", loss_, name,
            given.shape(), output_, labels_);
    return given;
  }

  /// Where there is a decoder, the plain mask is the encoder's.
  const char* mask_name() const {
    return find_input(graph_, "decoder_input_ids") ? "decoder_attention_mask" : "attention_mask";
  }

  /// Null if the batch has none.
  Value attention_mask() const {
    const bool has_mask = find_input(graph_, mask_name()) || is_fed(graph_, mask_name());
    return has_mask ? cast(per_token(mask_name()), DType::Bool) : Value();
  }

  /// Ignoring the last position costs less than slicing it off the logits, the step's largest tensor.
  Value shifted(const Value& labels) const {
    const int64_t axis = position_axis();
    Value next = slice(labels, axis, {.start = 1});
    if (const Value mask = attention_mask()) {
      next = where(slice(mask, axis, {.start = 1}) & slice(mask, axis, {.stop = -1}), next, options_.ignore_index);
    }
    Ints after{0, 0};
    after[axis] = 1;
    return pad(next, {0, 0}, after, {.value = options_.ignore_index});
  }

  /// Whether to shift may depend on the data, so the graph holds both ways, and the trainer sets a switch.
  Value aligned(const Value& labels, bool is_next_token, TargetRule& rule) const {
    const auto unshifted = [&] {
      const Value mask = is_next_token ? attention_mask() : Value();
      return mask ? where(mask, labels, options_.ignore_index) : labels;
    };
    if (options_.shift) return *options_.shift ? shifted(labels) : unshifted();
    const std::string tokens = tokens_input(graph_, labels_, rule.classes);
    if (tokens == target_ || (tokens.empty() && is_next_token)) return shifted(labels);
    const Shape* mask = given_shape(graph_, mask_name());
    if (tokens.empty() || (!is_next_token && mask && *mask != labels_)) return labels;

    rule.tokens = tokens;
    rule.length = labels_[position_axis()];
    rule.stride = split_at(labels_, position_axis()).inner;
    rule.shifts_by_default = is_next_token;
    const Value shifts = graph_.param(kShiftParam, Tensor::full({}, is_next_token, DType::I32), {.trainable = false});
    return where(shifts > 0, shifted(labels), unshifted());
  }

  LossTerms against_labels(const Value& given, bool is_sequence, bool is_next_token) const {
    TargetRule rule{TargetRule::Labels, target_, loss_, output_[axis_], 1, options_.ignore_index};
    Value labels = is_float(given.dtype()) ? widen(given) : cast(given, DType::I64);
    if (is_sequence) labels = aligned(labels, is_next_token, rule);
    expect(graph_, rule);

    const Value counted = not_equal(labels, options_.ignore_index);
    if (!is_log_probability_ && !is_float(labels.dtype())) {
      if (const auto fused = fuse_output_layer(logits_, labels, options_.ignore_index, options_.label_smoothing))
        return terms(sum(fused->losses), counted, equal(fused->best, labels));
    }
    Value losses = softmax_cross_entropy_with_logits(logits_, labels, {options_.ignore_index});
    if (const double smoothing = options_.label_smoothing; smoothing > 0) {
      losses = losses * (1 - smoothing) - where(counted, mean(log_softmax(logits_), {-1}), 0) * smoothing;
    }
    if (is_log_probability_) losses = losses - where(counted, log(sum(exp(logits_), {-1})), 0);
    return terms(sum(losses), counted, equal(argmax(logits_), cast(labels, DType::I64)));
  }

  /// A row of zeros has no label.
  LossTerms against_probabilities(const Value& given) const {
    const auto [outer, classes, inner] = split_at(output_, axis_);
    expect(graph_, {TargetRule::Distribution, target_, loss_, classes, inner});
    const Value wanted = move_axis(cast(given, logits_.dtype()), axis_, -1), total = sum(wanted, {-1});
    const Value counted = not_equal(total, 0);
    const Value is_valid = (reduce_min(wanted, {-1}) >= 0) & (~counted | (abs(total - 1) <= kDistributionTolerance));

    const double smoothing = options_.label_smoothing;
    const Value smoothed = wanted * (1 - smoothing) + smoothing / static_cast<double>(classes);
    const Value log_probabilities = is_log_probability_ ? logits_ : log_softmax(logits_);
    // A class that the model rules out costs nothing, unless the target has it.
    const Value losses = -sum(smoothed * where(smoothed > 0, log_probabilities, 0), {-1});
    return terms(sum_if_valid(where(counted, losses, 0), is_valid), counted, equal(argmax(logits_), argmax(wanted)));
  }

  LossTerms terms(const Value& total, const Value& counted, const Value& is_right) const {
    const auto count = [&](const Value& flags) { return sum(cast(flags, logits_.dtype())); };
    return {total, count(counted), count(counted & is_right)};
  }

  Graph& graph_;
  std::string target_;
  CrossEntropyLossOptions options_;
  const char* loss_;
  Shape output_, labels_;
  std::vector<AxisRole> roles_;  ///< Of the labels' axes.
  int64_t axis_ = 0;
  Value logits_;
  bool is_log_probability_ = false;
};

std::string describe(std::optional<Scores> scores) {
  constexpr const char* kNames[] = {"logits", "probabilities", "log-probabilities"};
  return scores ? fmt::format(", scores={}", kNames[static_cast<int>(*scores)]) : "";
}

std::string name_of(std::string_view loss, const std::string& target, const CrossEntropyLossOptions& options) {
  require(options.label_smoothing >= 0 && options.label_smoothing <= 1, "{}: label smoothing must be in [0, 1], not {}",
          loss, options.label_smoothing);
  std::string stated = describe(options.scores);
  if (options.class_axis) stated += fmt::format(", class_axis={}", *options.class_axis);
  if (options.shift) stated += fmt::format(", shift={}", *options.shift);
  return fmt::format("{}({}, ignore_index={}, label_smoothing={}{})", loss, target, options.ignore_index,
                     options.label_smoothing, stated);
}

}  // namespace

Loss::Loss(std::string name, std::function<Value(Graph&, const Values&)> function) : name(std::move(name)) {
  terms = [function = std::move(function)](Graph& graph, const Values& outputs) -> LossTerms {
    const Value losses = widen(function(graph, outputs));
    if (losses.rank() > 0) return {sum(losses), scalar_like(losses, losses.shape().element_count())};
    const int64_t rows = outputs[0].rank() > 0 ? outputs[0].shape()[0] : 1;
    return {losses * rows, scalar_like(losses, rows)};
  };
}

Loss cross_entropy_loss(const std::string& target, CrossEntropyLossOptions options) {
  const auto terms = [=](Graph&, const Values& outputs) {
    return Classification(outputs, target, options, "cross-entropy").against_target();
  };
  return {name_of("cross-entropy", target, options), terms, LossKind::Classes};
}

Loss next_token_loss(const std::string& target, CrossEntropyLossOptions options) {
  const auto terms = [=](Graph& graph, const Values& outputs) {
    const bool has_labels = find_input(graph, target) && !find_input(graph, "labels") && is_fed(graph, "labels");
    return Classification(outputs, has_labels ? "labels" : target, options, "next-token").against_next_tokens();
  };
  return {name_of("next-token", target, options), terms, LossKind::Classes};
}

Loss mse_loss(const std::string& target) {
  const auto terms = [=](Graph&, const Values& outputs) {
    const Value prediction = widen(prediction_of(outputs, "mse"));
    const Value error = prediction - elementwise_target(prediction, target, "mse");
    return LossTerms{sum(error * error), scalar_like(error, error.shape().element_count())};
  };
  return {"mse(" + target + ")", terms, LossKind::Regression};
}

Loss bce_loss(const std::string& target, BceLossOptions options) {
  const auto terms = [=](Graph& graph, const Values& outputs) {
    const Value output = prediction_of(outputs, "bce"), truth = elementwise_target(widen(output), target, "bce");
    expect(graph, {TargetRule::Probability, target, "bce"});
    const auto [losses, says_yes] = binary_scores(output, truth, options.scores);
    return LossTerms{sum_if_valid(losses, (truth >= 0) & (truth <= 1)),
                     scalar_like(truth, truth.shape().element_count()),
                     sum(cast(equal(says_yes, truth > 0.5), truth.dtype()))};
  };
  return {fmt::format("bce({}{})", target, describe(options.scores)), terms, LossKind::Binary};
}

}  // namespace cotan
