// The usual settings for each job, and the Trainer that a recipe stands for.
#pragma once

#include "tuning/task.h"

namespace cotan::tuning {

/// The options' recipe, completed for tensors.
Recipe recipe_for_tensors(const TrainOptions& options);
/// Completes it for these examples, but for `eval_split` and `keep`.
Recipe recipe_for_examples(const TrainOptions& options, const Pipeline& model, const Examples& training);

Trainer make_trainer(const Task& task, const TrainOptions& options);

}  // namespace cotan::tuning
