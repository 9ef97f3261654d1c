// The files of `cotan train`: trying them before the training, and keeping the training when one of them fails.
#pragma once

#include "training_settings.h"

namespace cotan::cli {

/// Throws if an output would replace what it must not, or cannot be written.
void check_files(const TrainingSettings& settings);
/// The rest of that check for --output, which needs to know what is trained.
void check_planned_output(const TrainingSettings& settings, const Trainer& trainer);

/// Writes --output, and gives the weights in it. If that fails, the error says where the training has been put instead.
Feeds save_output(const TrainingSettings& settings, const Func& model, const Trainer& trainer);

/// Puts the tuned model, or else its weights, in a new file in the first of a few folders that takes it. Gives a
/// sentence that says where, or that it could not.
std::string rescue(const TrainingSettings& settings, const Func& model, const Trainer& trainer);

}  // namespace cotan::cli
