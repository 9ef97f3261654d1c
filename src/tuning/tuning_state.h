// What a Tuning holds, shared by its run and its outputs.
#pragma once

#include "tuning/task.h"

namespace cotan {

struct [[gnu::visibility("hidden")]] Tuning::State {
  State(TrainOptions options, tuning::Task task);

  /// Tells the listener, or else standard error.
  void warn(const std::string& message) const;

  const TrainOptions options;
  tuning::Task task;
  Trainer trainer;
  TuningReport report;
  bool has_run = false;
};

namespace tuning {

// Each of these throws if an output could not be saved, as far as its arguments tell.
void check_output_folders(const TrainOptions& options);
void check_output_formats(const Task& task, const TrainOptions& options);
void check_output_room(const Trainer& trainer, const TrainOptions& options);

}  // namespace tuning
}  // namespace cotan
