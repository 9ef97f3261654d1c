// What a run of `train` is to learn, settled from the model, the data and the options.
#pragma once

#include <variant>

#include "cotan/tuning.h"

namespace cotan::tuning {

/// Examples, or tensors with a row for each sample, as a `Trainer` takes them.
class TaskData {
 public:
  explicit TaskData(Examples examples) : contents_(std::move(examples)) {}
  /// `rows` are the places in the file of these rows, where they are not all of it.
  TaskData(Feeds tensors, std::filesystem::path file, Ints rows = {})
      : contents_(std::move(tensors)), file_(std::move(file)), rows_(std::move(rows)) {}

  int64_t size() const;
  /// Null for tensors.
  const Examples* examples() const { return std::get_if<Examples>(&contents_); }

  bool fit(Trainer& trainer, const FitOptions& options, bool augments) const;
  Metrics evaluate(Trainer& trainer, const EvaluateOptions& options) const;

 private:
  /// A `Trainer` names the row of a bad target, but does not know its file.
  void naming_file(const std::function<void()>& work) const;

  std::variant<Examples, Feeds> contents_;
  std::filesystem::path file_;
  Ints rows_;
};

struct Task {
  Pipeline model;  ///< With the job's head.
  std::vector<std::string> new_params;
  Loss loss;
  bool is_classifier = false;
  Recipe recipe;  ///< With nothing left out.
  TaskData training;
  std::optional<TaskData> held_out;
  /// Where no examples are held out, some of those for training, to tell whether it has helped.
  std::optional<TaskData> sample;
};

Task task_of_examples(const Pipeline& model, const std::filesystem::path& data, const TrainOptions& options);
Task task_of_tensors(const Pipeline& model, const std::filesystem::path& data, const TrainOptions& options);

/// By the options' name, which is not contrastive.
Loss named_loss(const LossOptions& options, const std::string& target);

/// The accuracy of always naming the largest class.
double chance_of(const Evaluation& evaluation);

inline void remark(const TrainOptions& options, const std::string& text) {
  if (options.on_remark) options.on_remark(text);
}
/// To the options' listener, or else to standard error.
void warn(const TrainOptions& options, const std::string& message);

}  // namespace cotan::tuning
