// How a Trainer tells a builder that it is training, and the seeds that its randomness comes from.
#pragma once

#include "cotan/trainer.h"
#include "ir/seeds.h"
#include "transforms/training_mode.h"

namespace cotan {

/// Puts `graph` into training, and declares the input for its key. `options` must outlive the build.
void begin_training(Graph& graph, const TrainerOptions& options, Mode::Statistics statistics);

}  // namespace cotan
