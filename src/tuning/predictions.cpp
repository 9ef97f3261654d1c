// Runs a model over examples, and reads its output as labels, numbers or embeddings.
#include "cotan/predictions.h"

#include <algorithm>
#include <cmath>

#include "cotan/boundary.h"
#include "cotan/nn.h"
#include "ir/fail.h"
#include "ir/format.h"
#include "ir/stopping.h"
#include "train/output_layer.h"
#include "train/output_range.h"

namespace cotan {
namespace {

/// Scores that are probabilities already stay as they are.
Value probabilities_of(const Value& output, int64_t rows, bool is_multi_label) {
  const Value scores = reshape(cast(output, DType::F32), {rows, -1});
  const FinalActivation last = logits_of(output).activation;
  if (last != FinalActivation::None) return last == FinalActivation::LogSoftmax ? exp(scores) : scores;
  const OutputRange range = range_of(output);
  if (range.kind == OutputRange::Probability) return scores / range.scale;
  if (range.kind == OutputRange::Logarithm) return exp(scores);
  return is_multi_label ? sigmoid(scores) : softmax(scores);
}

/// f32 [rows, any]: a probability for each label, a number for each target, or the output as it is.
Value answers_in(const Graph& graph, const Values& outputs, const Pipeline& model) {
  const Preprocessing& meaning = model.preprocessing();
  const size_t chosen = first_trainable_output(outputs);
  const Value& output = outputs[chosen];
  const int64_t rows = graph.type(graph.inputs()[0].id).shape[0];
  require(output.rank() > 0 ? output.shape()[0] == rows || rows == 1 : rows == 1,
          "the model's output {} has no row for each of {} examples", output.shape(), rows);
  const int64_t width = output.shape().element_count() / rows;
  if (meaning.objective != Objective::Classes) {
    require(meaning.objective != Objective::Numbers || width == std::ssize(meaning.targets),
            "the model's output is {}, and not a number for each of its {} targets", output.shape(),
            meaning.targets.size());
    return reshape(cast(output, DType::F32), {rows, width});
  }
  require(width == std::ssize(meaning.labels), "the model's output is {}, and not one score for each of its {} labels",
          output.shape(), meaning.labels.size());
  const Boundary& boundary = boundary_of(model.func());
  const Port* port = boundary.ports.empty() ? nullptr : boundary.find(model.func().outputs()[chosen]);
  if (port && port->kind == Port::Kind::Maps) return output;  // a classical model's own probabilities
  return probabilities_of(output, rows, meaning.is_multi_label);
}

/// Answers on the host.
class Answers {
 public:
  explicit Answers(const Tensor& answers) : width_(answers.shape()[1]), values_(answers.to_vector<float>()) {}
  std::span<const float> operator[](size_t row) const { return std::span(values_).subspan(row * width_, width_); }
  size_t size() const { return values_.size() / width_; }

 private:
  size_t width_;
  std::vector<float> values_;
};

size_t likeliest(std::span<const float> probabilities) {
  return std::ranges::max_element(probabilities) - probabilities.begin();
}

std::optional<int64_t> fixed_rows(const Func& model) {
  const std::vector<InputSpec> inputs = model.inputs();
  const auto first = std::ranges::find(inputs, false, &InputSpec::is_optional);
  const bool is_fixed = first != inputs.end() && !first->shape.empty() && !first->shape[0].is_dynamic;
  return is_fixed ? std::optional(first->shape[0].size) : std::nullopt;
}

/// The first rows of a batch are those of `which`. Any others only fill it up.
using TakeBatch = std::function<void(Feeds batch, std::span<const int64_t> which)>;

/// False if it was stopped.
bool for_each_batch(const Func& model, const Examples& examples, const PredictOptions& options, const TakeBatch& take) {
  require(options.batch >= 1, "the batch size must be 1 or more, not {}", options.batch);
  const std::optional<int64_t> fixed = fixed_rows(model);
  const BatchOptions batching{.size = fixed.value_or(options.batch)};
  const EpochStart in_order{.shuffle = false};
  const BatchSource source = examples.batches(batching);
  const BatchSource::Next next = source.start(in_order);
  int64_t done = 0;
  for (const std::vector<int64_t>& which : examples.order(batching, in_order)) {
    if (options.stop.stop_requested()) return false;
    std::vector<int64_t> filled = which;
    filled.resize(fixed.value_or(which.size()), which.back());
    const auto work = [&] { take(fixed ? examples.batch(filled) : next().value().feeds, which); };
    if (!run_unless_stopped([&] { return options.stop.stop_requested(); }, work)) return false;
    done += std::ssize(which);
    if (options.on_progress) options.on_progress(done);
  }
  return true;
}

std::vector<std::string> class_numbers(size_t count) {
  std::vector<std::string> labels;
  while (labels.size() < count) labels.push_back(std::to_string(labels.size()));
  return labels;
}

/// A model that records no statistics takes and gives numbers as they are.
bool are_in_units_of(const std::vector<NumberColumn>& own, const std::vector<NumberColumn>& given) {
  const auto are_alike = [](const NumberColumn& a, const NumberColumn& b) {
    return a.mean == b.mean && a.deviation == b.deviation;
  };
  return std::ranges::equal(own.empty() ? std::vector<NumberColumn>(given.size()) : own, given, are_alike);
}

/// Labels and statistics that the data chose for itself would make every figure wrong.
void require_read_for(const Preprocessing& model, const Preprocessing& data, bool targets_count) {
  const bool has_same_targets =
      (!model.objective || model.objective == data.objective) &&
      data.labels == (model.labels.empty() ? class_numbers(data.labels.size()) : model.labels) &&
      are_in_units_of(model.targets, data.targets);
  require(are_in_units_of(model.number_columns, data.number_columns) && (has_same_targets || !targets_count),
          "the examples have another objective, other labels or other units than the model; load them for this model, "
          "with is_for_evaluation");
}

/// Gives the labels, or a null tensor.
Tensor take_labels(Feeds& batch) {
  const auto entry = std::ranges::find(batch, kLabels, &Feed::name);
  if (entry == batch.end()) return {};
  Tensor labels = entry->value.tensor;
  batch.erase(entry);
  return labels;
}

Shape output_shape(const Func& model, const Examples& examples) {
  Feeds batch = examples.batch(Ints(fixed_rows(model).value_or(1), 0));
  take_labels(batch);
  const Graph graph = model.graph(batch);
  Values outputs;
  for (const Graph::Output& output : graph.outputs()) outputs.push_back(graph.value(output.id));
  return outputs[first_trainable_output(outputs)].shape();
}

/// An encoder without a head gives a vector for each position, and is asked for its embedding instead.
Pipeline ready_to_answer(const Pipeline& model, const Examples& examples) {
  require_read_for(model.preprocessing(), examples.preprocessing(), false);
  if (model.preprocessing().objective || output_shape(model.func(), examples).rank() != 3) return model;
  Preprocessing embedding = model.preprocessing();
  embedding.objective = Objective::Pairs;
  return model.suited_to(embedding);
}

Prediction prediction_of(std::span<const float> answer, const Preprocessing& meaning) {
  Prediction prediction;
  const bool has_label = meaning.objective == Objective::Classes;
  if (has_label) prediction = {meaning.labels[likeliest(answer)], answer[likeliest(answer)]};
  if (!has_label || meaning.is_multi_label) prediction.values.assign(answer.begin(), answer.end());
  for (size_t at = 0; meaning.objective == Objective::Numbers && at < answer.size(); ++at)
    prediction.values[at] = prediction.values[at] * meaning.targets[at].deviation + meaning.targets[at].mean;
  return prediction;
}

/// A model that has no objective is measured by the data's, if its own head will do for that.
Pipeline ready_to_measure(const Pipeline& model, const Examples& examples) {
  Preprocessing job = examples.preprocessing();
  require(job.objective.has_value(), "the examples have no targets to measure the model by");
  require_read_for(model.preprocessing(), job, true);
  if (job.objective == Objective::Pairs) return model.suited_to(job);  // the data says how many texts are a group
  if (model.preprocessing().objective) return model;

  if (job.objective == Objective::Classes && model.preprocessing().labels.empty()) {
    const Shape scores = output_shape(model.func(), examples);  // the data need not have the last classes
    if (scores.rank() == 2) job.labels = class_numbers(std::max<int64_t>(scores[1], std::ssize(job.labels)));
  }
  Pipeline suited = model.suited_to(job);
  require(suited.new_params().empty(), "{} has no head for these targets; train it on them first", model.func().name());
  return suited;
}

/// Counts answers against their targets, class by class or column by column.
class Scoreboard {
 public:
  explicit Scoreboard(const Preprocessing& meaning)
      : meaning_(meaning),
        classes_(meaning.objective == Objective::Classes ? meaning.labels.size() : 0),
        errors_(meaning.objective == Objective::Numbers ? meaning.targets.size() : 0) {}

  bool needs_answers() const { return !classes_.empty() || !errors_.empty(); }

  void add(const Answers& answers, const Tensor& labels, size_t rows) {
    rows_ += static_cast<double>(rows);
    if (classes_.empty()) return add_numbers(answers, Answers(labels), rows);
    const std::vector<int64_t> truths = labels.to_vector<int64_t>();
    for (size_t row = 0; row < rows; ++row) {
      const size_t truth = truths[row], answer = likeliest(answers[row]);
      ++classes_.at(truth).examples;
      ++classes_[answer].predicted;
      classes_[answer].right += answer == truth;
    }
  }

  void report(Evaluation& evaluation) const {
    const auto share = [](double part, double whole) { return whole > 0 ? std::optional(part / whole) : std::nullopt; };
    double all_right = 0;
    for (size_t at = 0; at < classes_.size(); ++at) {
      const auto [examples, predicted, right] = classes_[at];
      evaluation.classes.push_back({meaning_.labels[at], examples, share(right, predicted), share(right, examples)});
      all_right += right;
    }
    if (!classes_.empty()) evaluation.accuracy = share(all_right, rows_);
    for (size_t at = 0; at < errors_.size(); ++at) {
      const auto [absolute, square] = errors_[at];
      evaluation.targets.push_back({meaning_.targets[at].name, absolute / rows_, std::sqrt(square / rows_)});
    }
  }

 private:
  struct Counts {
    int64_t examples = 0, predicted = 0, right = 0;
  };
  struct Errors {
    double absolute = 0, square = 0;
  };

  void add_numbers(const Answers& answers, const Answers& truths, size_t rows) {
    for (size_t row = 0; row < rows; ++row) {
      for (size_t at = 0; at < errors_.size(); ++at) {
        const double error = (answers[row][at] - truths[row][at]) * meaning_.targets[at].deviation;
        errors_[at].absolute += std::abs(error);
        errors_[at].square += error * error;
      }
    }
  }

  const Preprocessing& meaning_;
  std::vector<Counts> classes_;
  std::vector<Errors> errors_;
  double rows_ = 0;
};

/// Gives "sum", "count" and perhaps "correct", as in `LossTerms`, and perhaps "answers". Where only the first `rows`
/// rows of a batch are real, the loss sees only those.
Func measuring(const Pipeline& model, bool gives_answers, std::optional<int64_t> rows = std::nullopt) {
  return {model.func().name(), [=](Graph& graph) {
            Values outputs = model.func().call(graph);
            const Value answers = gives_answers ? answers_in(graph, outputs, model) : Value();
            if (rows) outputs = {slice(outputs[first_trainable_output(outputs)], 0, {.stop = rows})};
            const LossTerms terms = model.loss().terms(graph, outputs);
            graph.add_output("sum", cast(terms.sum, DType::F32));
            graph.add_output("count", cast(terms.count, DType::F32));
            if (terms.correct) graph.add_output("correct", cast(terms.correct, DType::F32));
            if (answers) graph.add_output("answers", answers);
          }};
}

}  // namespace

std::vector<Prediction> predict(const Pipeline& given, const Examples& examples, const PredictOptions& options) {
  require(!given.is_decoder(), "{} is a language model, which has no labels or values to predict; use generate",
          given.func().name());
  if (examples.size() == 0) return {};
  const Pipeline model = ready_to_answer(given, examples);
  const Func answering(model.func().name(),
                       [model](Graph& graph) { return answers_in(graph, model.func().call(graph), model); });

  const bool is_fixed = fixed_rows(model.func()).has_value();
  std::vector<Prediction> predictions(examples.size());
  const auto answer = [&](Feeds batch, std::span<const int64_t> which) {
    const bool may_have_filler = bool(take_labels(batch)) || is_fixed;
    const Answers answers(answering.run_on(options.device, batch)[0]);
    require(may_have_filler || answers.size() == which.size(),
            "these examples are pairs, and an embedding is of one text; load one column, without targets");
    for (size_t row = 0; row < which.size(); ++row) {
      if (!std::ranges::all_of(answers[row], [](float value) { return std::isfinite(value); }))
        fail(ErrorKind::InvalidArgument, "{}: the model's answer is not finite", examples.place(which[row]));
      predictions[which[row]] = prediction_of(answers[row], model.preprocessing());
    }
  };
  if (!for_each_batch(model.func(), examples, options, answer)) fail(ErrorKind::Stopped, "predicting was stopped");
  return predictions;
}

Prediction predict(const Pipeline& model, std::string_view text, const PredictOptions& options) {
  return predict(model, examples_of_texts({std::string(text)}, model), options)[0];
}

Evaluation evaluate(const Pipeline& given, const Examples& examples, const PredictOptions& options) {
  require(examples.size() > 0, "there are no examples to measure the model by");
  const Pipeline model = ready_to_measure(given, examples);
  Scoreboard scoreboard(model.preprocessing());
  const Func measure = measuring(model, scoreboard.needs_answers());
  const std::optional<int64_t> fixed = fixed_rows(model.func());
  const bool has_labels = model.preprocessing().objective != Objective::Pairs;
  require(has_labels || !fixed, "{} takes a fixed number of rows, so it cannot be measured on pairs",
          model.func().name());

  double total = 0, count = 0;
  std::optional<double> correct;
  for_each_batch(model.func(), examples, options, [&](Feeds batch, std::span<const int64_t> which) {
    const auto labels = std::ranges::find(batch, kLabels, &Feed::name);
    require(!has_labels || labels != batch.end(), "the examples have no targets to measure the model by");
    const int64_t rows = std::ssize(which);
    const bool is_filled_up = fixed && rows < *fixed;
    if (is_filled_up) labels->value = labels->value.tensor.rows(0, rows);
    const Results results =
        (is_filled_up ? measuring(model, scoreboard.needs_answers(), rows) : measure).run_on(options.device, batch);
    total += results["sum"].item<float>();
    count += results["count"].item<float>();
    if (std::ranges::count(results.names(), "correct") > 0)
      correct = correct.value_or(0) + results["correct"].item<float>();
    if (scoreboard.needs_answers()) scoreboard.add(Answers(results["answers"]), labels->value.tensor, which.size());
  });

  Evaluation evaluation{.loss = count > 0 ? total / count : NAN};
  if (correct && count > 0) evaluation.accuracy = *correct / count;
  scoreboard.report(evaluation);
  return evaluation;
}

}  // namespace cotan
