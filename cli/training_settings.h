// The flags of `cotan train`, and the library's options that they stand for.
#pragma once

#include <cotan/tuning.h>

#include "data_flags.h"
#include "shared_flags.h"

namespace cotan::cli {

struct TrainingSettings {
  static constexpr int kNotGiven = -1;  ///< For where 0 is not the same as the job's default.

  std::string model, data, eval, output, adapter_output, log, checkpoint;
  int64_t epochs = kNotGiven, batch = kNotGiven, warmup = kNotGiven, seed = 0;
  double lr = kNotGiven, weight_decay = kNotGiven, clip = kNotGiven, eval_split = kNotGiven, lora_alpha = 0;
  Strings lr_for, weight_decay_for;
  std::string schedule, keep, shares;
  std::string scores, class_axis, shift;
  std::string pool, mask, padding_mask, channel_axis;
  bool no_shuffle = false, no_dropout = false, no_augment = false;
  TrainOptions options;  ///< Takes the flags that need no converting.
  DataFlags columns;
  SharedFlags shared;
};

std::vector<Flag> flags_of(TrainingSettings& settings);
/// Without listeners. What `Tuning::check` refuses is a `UsageError`.
TrainOptions options_of(const TrainingSettings& settings);
/// --adapter-output and --output, as far as they are given.
Strings outputs_of(const TrainingSettings& settings);
Pipeline load_for_training(const TrainingSettings& settings);

}  // namespace cotan::cli
