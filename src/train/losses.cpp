// The built-in losses.
#include "cotan/losses.h"

#include "ir/graph_state.h"
#include "ops/building.h"
#include "train/output_layer.h"

namespace cotan {
namespace {

Value scalar_like(const Value& like, int64_t number) { return like.graph().full({}, number, like.dtype()); }

/// The entry of the batch in the type that it came in. Flat numbers take the `usual` shape.
Value declare_target(Graph& graph, const std::string& name, const TensorType& usual) {
  if (find_input(graph, name)) return graph.find(name);
  const auto& arguments = state_of(graph).frames.back().arguments;
  const auto given = arguments.find(name);
  if (given == arguments.end()) return graph.input(name, usual.shape, usual.dtype);
  const TensorType& type = given->second.type;
  if (!given->second.is_flat) return graph.input(name, type.shape, type.dtype);
  return graph.input(name, usual.shape, is_float(type.dtype) ? DType::F32 : DType::I64);
}

Value prediction_of(const Values& outputs, std::string_view loss) {
  require(!outputs.empty(), "{}: the model has no output", loss);
  require(is_float(outputs[0].dtype()), "{}: the model's first output is {}, which has no gradient", loss,
          outputs[0].type());
  return outputs[0];
}

Shape without_last_axis(const Shape& shape) { return std::span(shape.begin(), shape.end() - 1); }

bool equal_but_for_trailing_one(const Shape& a, const Shape& b) {
  const auto extends = [](const Shape& longer, const Shape& shorter) {
    return longer.rank() > 0 && longer[-1] == 1 && without_last_axis(longer) == shorter;
  };
  return a == b || extends(a, b) || extends(b, a);
}

/// A target for each element of the prediction. Broadcasting would compare every row with every other.
Value elementwise_target(const Value& prediction, const std::string& name, std::string_view loss) {
  const Value target = declare_target(prediction.graph(), name, prediction.type());
  require(equal_but_for_trailing_one(target.shape(), prediction.shape()),
          "{}: the target \"{}\" is {}, but the model's output is {}", loss, name, target.shape(), prediction.shape());
  return cast(reshape_like(target, prediction), prediction.dtype());
}

/// The first output's logits, with the classes on the last axis.
class ClassLogits {
 public:
  ClassLogits(const Values& outputs, std::string_view loss) {
    const Logits found = logits_of(prediction_of(outputs, loss));
    output_ = found.value.shape();
    is_pooled_ = output_.rank() == 4 && output_[2] == 1 && output_[3] == 1;  // as a classifier of convolutions alone
    axis_ = found.class_axis ? found.class_axis : (is_pooled_ ? std::optional<int64_t>(1) : std::nullopt);
    require(output_.rank() > 0 && output_[axis_.value_or(-1)] > 1,
            "{}: the model's output {} needs two or more classes on its last axis; for one, use binary cross-entropy",
            loss, output_);
    value = arrange(widen(found.value));
  }

  /// Probabilities in the arrangement of `value`, or null if the target has not the output's shape.
  Value as_probabilities(const Value& target) const {
    if (is_pooled_ && target.shape() == value.shape()) return target;
    if (target.shape() != output_) return {};
    require(axis_ || output_.rank() < 4,
            "cross-entropy: nothing shows which axis of {} has the classes; end the model in a softmax over it",
            output_);
    return arrange(target);
  }

  Value value;

 private:
  Value arrange(const Value& x) const { return is_pooled_ ? flatten(x, 1) : move_axis(x, axis_.value_or(-1), -1); }

  Shape output_;
  bool is_pooled_ = false;
  std::optional<int64_t> axis_;
};

Value as_labels(const Value& target) { return is_float(target.dtype()) ? widen(target) : cast(target, DType::I64); }

LossTerms against_labels(const Value& logits, const Value& labels, const CrossEntropyLossOptions& options) {
  const Value counted = not_equal(labels, options.ignore_index);
  Value losses = softmax_cross_entropy_with_logits(logits, labels, {options.ignore_index});
  if (const double smoothing = options.label_smoothing; smoothing > 0) {
    losses = losses * (1 - smoothing) - where(counted, mean(log_softmax(logits), {-1}), 0) * smoothing;
  }
  const Value right = counted & equal(argmax(logits), cast(labels, DType::I64));
  return {sum(losses), sum(cast(counted, logits.dtype())), sum(cast(right, logits.dtype()))};
}

LossTerms against_probabilities(const Value& logits, const Value& probabilities, double smoothing) {
  const int64_t classes = logits.shape()[-1];
  const Value smoothed = probabilities * (1 - smoothing) + smoothing / static_cast<double>(classes);
  return {-sum(smoothed * log_softmax(logits)), scalar_like(logits, logits.shape().element_count() / classes),
          sum(cast(equal(argmax(logits), argmax(probabilities)), logits.dtype()))};
}

std::string name_of(std::string_view loss, const std::string& target, const CrossEntropyLossOptions& options) {
  require(options.label_smoothing >= 0 && options.label_smoothing <= 1, "{}: label smoothing must be in [0, 1], not {}",
          loss, options.label_smoothing);
  return fmt::format("{}({}, ignore_index={}, label_smoothing={})", loss, target, options.ignore_index,
                     options.label_smoothing);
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
  return {name_of("cross-entropy", target, options), [=](Graph& graph, const Values& outputs) {
            const ClassLogits classes(outputs, "cross-entropy");
            const Value& logits = classes.value;
            const Shape shape = without_last_axis(logits.shape());
            const Value given = declare_target(graph, target, {shape, DType::I64});
            if (const Value probabilities = classes.as_probabilities(given)) {
              return against_probabilities(logits, cast(probabilities, logits.dtype()), options.label_smoothing);
            }
            require(equal_but_for_trailing_one(given.shape(), shape),
                    "cross-entropy: the target \"{}\" is {}, but the model's output {} needs labels {}", target,
                    given.shape(), logits.shape(), shape);
            return against_labels(logits, as_labels(reshape_to(given, shape)), options);
          }};
}

Loss next_token_loss(const std::string& target, CrossEntropyLossOptions options) {
  return {name_of("next-token", target, options), [=](Graph& graph, const Values& outputs) {
            const Value logits = ClassLogits(outputs, "next-token").value;
            require(logits.rank() == 3 && logits.shape()[1] > 1,
                    "next-token: the model's output is {}, not [batch, two or more positions, vocabulary]",
                    logits.shape());
            const TensorType tokens{without_last_axis(logits.shape()), DType::I64};
            const auto per_token = [&](const std::string& name) {
              const Value given = declare_target(graph, name, tokens);
              require(given.shape() == tokens.shape, "next-token: \"{}\" is {}, but the model's output {} needs {}",
                      name, given.shape(), logits.shape(), tokens.shape);
              return given;
            };
            Value next = slice(as_labels(per_token(target)), 1, {.start = 1});
            if (find_input(graph, "attention_mask") || is_fed(graph, "attention_mask")) {
              const Value mask = cast(per_token("attention_mask"), DType::Bool);
              next = where(slice(mask, 1, {.start = 1}) & slice(mask, 1, {.stop = -1}), next, options.ignore_index);
            }
            // Ignoring the last position costs less than slicing it off the logits, the step's largest tensor.
            return against_labels(logits, pad(next, {0, 0}, {0, 1}, {.value = options.ignore_index}), options);
          }};
}

Loss mse_loss(const std::string& target) {
  return {"mse(" + target + ")", [=](Graph&, const Values& outputs) {
            const Value prediction = widen(prediction_of(outputs, "mse"));
            const Value error = prediction - elementwise_target(prediction, target, "mse");
            return LossTerms{sum(error * error), scalar_like(error, error.shape().element_count())};
          }};
}

Loss bce_loss(const std::string& target) {
  return {"bce(" + target + ")", [=](Graph&, const Values& outputs) {
            const Value logits = widen(logits_of(prediction_of(outputs, "bce")).value);
            const Value truth = elementwise_target(logits, target, "bce");
            return LossTerms{sum(softplus(logits) - logits * truth),
                             scalar_like(logits, logits.shape().element_count()),
                             sum(cast(equal(logits > 0, truth > 0.5), logits.dtype()))};
          }};
}

}  // namespace cotan
