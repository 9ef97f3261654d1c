// The flags of `cotan train`, and the model, data, loss and optimizer that they stand for.
#pragma once

#include <cotan/trainer.h>

#include "shared_flags.h"

namespace cotan::cli {

struct TrainingSettings {
  std::string model, data, eval, target, output, log, checkpoint, pool, shares;
  std::string loss = "cross-entropy", optimizer = "adamw", schedule = "constant";
  std::string lr, weight_decay;  ///< Text, since 0 is not the same as the optimizer's default.
  Strings lr_for, weight_decay_for;
  std::string scores, class_axis, shift;
  std::string mask, padding_mask, channel_axis;
  int64_t epochs = 1, batch = 32, seed = 0, new_head = 0;
  double momentum = 0, label_smoothing = 0, lora_alpha = 0, checkpoint_seconds = FitOptions().checkpoint_seconds;
  bool no_shuffle = false, nesterov = false;
  TrainerOptions trainer;
  SharedFlags shared;
};

std::vector<Flag> flags_of(TrainingSettings& settings);
/// Refuses flags that would be ignored, and fills in those that follow from others.
void check_settings(TrainingSettings& settings);

Func load_for_training(const TrainingSettings& settings);
/// The entries of a file that the model and the loss read.
Feeds read_data(const std::string& path, const Func& model, const TrainingSettings& settings);
/// The model with the head that --new-head asks for, if it is given.
Func with_head(const Func& model, const TrainingSettings& settings, const Feeds& data);
/// `read_data` keeps the masks that a new head might take. This drops those that the model with its head does not.
void drop_unused_masks(Feeds& data, const Func& model, const TrainingSettings& settings);
Loss loss_of(const TrainingSettings& settings);
Optimizer optimizer_of(const TrainingSettings& settings);
TrainerOptions trainer_options(const TrainingSettings& settings);

}  // namespace cotan::cli
