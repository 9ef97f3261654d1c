// What `cotan train` tells of a run: what it trains, its progress, each epoch's results, and the log.
#pragma once

#include <cotan/trainer.h>

#include "json.h"
#include "step_log.h"
#include "terminal.h"

namespace cotan::cli {

class TrainingReport {
 public:
  /// `log_path` may be empty. With `as_json`, standard output is left to `finish`, and the rest goes to standard error.
  TrainingReport(const Trainer& trainer, const std::string& log_path, bool as_json);

  /// Lists what will be trained, and what will not.
  void announce();
  /// The held-out metrics of the model as it came.
  void baseline(const Metrics& held_out);
  void step(const Progress& progress);
  void epoch(const Progress& progress, const std::optional<Metrics>& held_out);
  /// Reads the results of the steps so far, which waits for the device.
  void catch_up();
  bool has_steps() const { return has_steps_; }
  /// From `Trainer::fit`. One that repeats the last is left out.
  void warn(const std::string& message);
  /// Says that a part of the run, such as "--log", has failed for good.
  void go_on_without(const std::string& part, const Error& error);
  const Strings& given_up() const { return given_up_; }
  /// `saved` has the weights that went into `output`.
  void finish(const std::string& output, const Feeds& saved);

 private:
  void tell(std::string_view line);
  void start(const Progress& first);
  void record(const Progress& progress);
  /// A log that fails is given up, since the training is worth more.
  void with_log(const std::function<void(StepLog&)>& use);

  const Trainer& trainer_;
  bool as_json_;
  bool has_steps_ = false;
  std::optional<StepLog> log_;
  std::string last_warning_;
  Strings given_up_;
  Strings announced_;
  std::optional<ProgressBar> bar_;
  std::vector<Progress> unread_;
  double read_at_ = 0;
  std::optional<double> recent_loss_;
  int64_t skipped_ = 0;
  struct Totals {
    double start = now();
    double loss = 0;  ///< Summed over the counted samples.
    int64_t samples = 0, counted = 0;
  } epoch_;
  std::vector<Json> epochs_;
  Json baseline_;
};

}  // namespace cotan::cli
