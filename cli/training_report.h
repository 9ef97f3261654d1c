// What `cotan train` tells of a run: what it trains, its progress, each epoch's results, and the log.
#pragma once

#include "step_log.h"
#include "terminal.h"
#include "training_settings.h"

namespace cotan::cli {

/// With --json, standard output is left to `finish`, and the rest goes to standard error.
class TrainingReport {
 public:
  TrainingReport(const Tuning& tuning, const TrainingSettings& settings);

  /// Tells of the job, and lists what will be trained and what will not.
  void announce();
  /// The held-out metrics of the model as it came.
  void baseline(const Metrics& held_out);
  void step(const StepReport& step);
  void epoch(const EpochReport& epoch);
  /// One that repeats the last is left out.
  void warn(const std::string& message);
  /// Before the outputs are saved, and after.
  void end_steps();
  void finish();

  bool has_steps() const { return first_step_ > 0; }
  bool lost_log() const { return lost_log_; }

 private:
  void tell(std::string_view line);
  void list_params();
  void start(const StepReport& first);
  /// A log that fails is given up, since the training is worth more.
  void with_log(const std::function<void(StepLog&)>& use);

  const Tuning& tuning_;
  const TrainingSettings& settings_;
  std::optional<StepLog> log_;
  bool lost_log_ = false;
  std::string last_warning_;
  Strings verdicts_;  ///< Warnings about the finished run, which come last so that they are seen.
  Strings announced_;
  int64_t first_step_ = 0;
  std::optional<ProgressBar> bar_;
  std::optional<double> recent_loss_;
};

}  // namespace cotan::cli
