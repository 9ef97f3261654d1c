// What `cotan train` tells of a run: what it trains, its progress, each epoch's results, and the log.
#pragma once

#include <cotan/trainer.h>

#include <cstdio>

#include "json.h"
#include "terminal.h"

namespace cotan::cli {

class TrainingReport {
 public:
  /// `log_path` may be empty. With `as_json`, standard output is left to `finish`, and the rest goes to standard error.
  TrainingReport(const Trainer& trainer, std::string log_path, bool as_json);

  /// Lists what will be trained.
  void announce();
  /// The held-out metrics of the model as it came.
  void baseline(const Metrics& held_out);
  void step(const Progress& progress);
  void epoch(const Progress& progress, const std::optional<Metrics>& held_out);
  /// Reads the results of the steps so far, which waits for the device.
  void catch_up();
  bool skipped_every_step() const { return skipped_ > 0 && skipped_ == trainer_.steps(); }
  void finish(const std::string& output);

 private:
  void tell(std::string_view line);
  void start(const Progress& first);
  void record(const Progress& progress);

  const Trainer& trainer_;
  std::string log_path_;
  bool as_json_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> log_{nullptr, std::fclose};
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
