// What `cotan train` chose and what came of it, as lines for people and as JSON.
#pragma once

#include "json.h"
#include "training_settings.h"

namespace cotan::cli {

/// The job, its data and its recipe. Not for tensors.
Strings describe_job(const Tuning& tuning);

// The figures for each class and for each target, as a table and as a list. Other jobs have none.
Strings describe_classes(const Evaluation& evaluation);
Strings describe_targets(const Evaluation& evaluation);
Json classes_of(const Evaluation& evaluation);
Json targets_of(const Evaluation& evaluation);

Json summary_of(const Tuning& tuning, const TrainingSettings& settings);

}  // namespace cotan::cli
