// Declares the flags of `cotan train`, and makes the library's options of them.
#include "training_settings.h"

#include <fmt/core.h>

#include <charconv>
#include <cmath>

#include "terminal.h"

namespace cotan::cli {
namespace {

double number_in(const std::string& text, std::string_view flag) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  require_usage(error == std::errc() && end == text.data() + text.size() && std::isfinite(number) && number >= 0,
                fmt::format("{} takes a number of at least 0, not \"{}\"", flag, text));
  return number;
}

std::vector<Optimizer::Override> overrides_in(const Strings& texts, std::string_view flag) {
  std::vector<Optimizer::Override> overrides;
  for (const std::string& text : texts) {
    const size_t sign = text.rfind('=');
    require_usage(sign != std::string::npos && sign > 0 && sign + 1 < text.size(),
                  fmt::format("{} takes a pattern and a number, such as '*.bias=0', not \"{}\"", flag, text));
    overrides.push_back({text.substr(0, sign), number_in(text.substr(sign + 1), flag)});
  }
  return overrides;
}

template <class Number>
std::optional<Number> if_given(Number number) {
  return number == TrainingSettings::kNotGiven ? std::nullopt : std::optional(number);
}

std::optional<int64_t> axis_in(const std::string& text) {
  return text.empty() ? std::nullopt : std::optional<int64_t>(std::stoi(text));
}

void complete(Recipe& recipe, const TrainingSettings& settings) {
  recipe.epochs = if_given(settings.epochs);
  recipe.batch = if_given(settings.batch);
  recipe.lr = if_given(settings.lr);
  recipe.lr_for = overrides_in(settings.lr_for, "--lr-for");
  recipe.weight_decay = if_given(settings.weight_decay);
  recipe.weight_decay_for = overrides_in(settings.weight_decay_for, "--weight-decay-for");
  recipe.warmup_steps = if_given(settings.warmup);
  if (settings.schedule == "constant") recipe.decay = Decay::None;
  if (settings.schedule == "cosine") recipe.decay = Decay::Cosine;
  if (settings.schedule == "linear") recipe.decay = Decay::Linear;
  recipe.clip_norm = if_given(settings.clip);
  recipe.eval_split = if_given(settings.eval_split);
  if (!settings.keep.empty()) recipe.keep = settings.keep == "best" ? Keep::Best : Keep::Last;
  recipe.shuffle = !settings.no_shuffle;
  recipe.dropout = !settings.no_dropout;
  recipe.augment = !settings.no_augment;
}

void complete(LossOptions& loss, const TrainingSettings& settings) {
  if (settings.scores == "logits") loss.scores = Scores::Logits;
  if (settings.scores == "probabilities") loss.scores = Scores::Probabilities;
  if (settings.scores == "log-probabilities") loss.scores = Scores::LogProbabilities;
  loss.class_axis = axis_in(settings.class_axis);
  if (!settings.shift.empty()) loss.shift = settings.shift == "yes";
}

void complete(HeadOptions& head, const TrainingSettings& settings) {
  if (!settings.pool.empty()) head.pooling = settings.pool == "mean" ? Pooling::Mean : Pooling::First;
  if (!settings.mask.empty()) head.mask = settings.mask == "none" ? "" : settings.mask;
  if (!settings.padding_mask.empty()) head.padding_mask = settings.padding_mask;
  head.channel_axis = axis_in(settings.channel_axis);
}

void complete(TrainerOptions& trainer, const TrainingSettings& settings) {
  const std::vector<Session> sessions = settings.shared.sessions();
  if (sessions.size() == 1) {
    trainer.device = sessions[0].device();
  } else {
    for (const Session& session : sessions) trainer.devices.push_back(session.device());
  }
  trainer.policy = sessions[0].policy();
  trainer.threads = static_cast<int>(settings.shared.threads);  // 0 lets the workers divide the cores
  for (const std::string& share : settings.shares.empty() ? Strings() : split(settings.shares, ',')) {
    require_usage(!share.empty(), "--shares takes a number for each worker, such as 1,3");
    trainer.shares.push_back(number_in(share, "--shares"));
  }
  trainer.seed = settings.seed;
  if (settings.lora_alpha > 0) trainer.lora.alpha = settings.lora_alpha;
}

void check_usage(TrainOptions options, const TrainingSettings& settings) {
  require_usage(settings.shared.shapes.empty(), "train takes its shapes from the data, and not from --shape");
  LoraOptions& lora = options.trainer.lora;
  if (!settings.shared.adapter.empty()) lora.rank = std::max<int64_t>(lora.rank, 1);  // it brings its own
  try {
    Tuning::check(settings.data, options);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::InvalidArgument) throw;
    throw UsageError(error.what());
  }
}

}  // namespace

std::vector<Flag> flags_of(TrainingSettings& settings) {
  TrainingSettings& s = settings;
  TrainerOptions& trainer = s.options.trainer;
  Recipe& recipe = s.options.recipe;
  return s.shared.after(s.columns.after({
      model_argument(s.model),
      {"--data", &s.data, "PATH",
       "A table, JSON Lines, a text file, a folder of pictures for each class, or tensors (npz, safetensors)", true},
      {"--loss",
       &s.options.loss.name,
       "",
       "The loss (default: the job's, and with tensors cross-entropy)",
       false,
       {"cross-entropy", "next-token", "mse", "bce", "contrastive"}},
      {"--scores",
       &s.scores,
       "",
       "What that output holds (default: what the graph shows)",
       false,
       {"logits", "probabilities", "log-probabilities"}},
      {"--class-axis",
       &s.class_axis,
       "",
       "Its axis with the classes (default: what the graph shows)",
       false,
       {"0", "1", "2", "3", "4", "-1"}},
      {"--shift",
       &s.shift,
       "",
       "Whether each position predicts the next label (default: what the data shows)",
       false,
       {"yes", "no"}},
      {"--output", &s.output, "PATH",
       "The tuned model as .onnx, .gguf or a folder, or its changed weights as .safetensors"},
      {"--adapter-output", &s.adapter_output, "PATH", "LoRA's updates alone, as .gguf or a folder in PEFT's layout"},
      {"--eval", &s.eval, "PATH", "Held-out data, for loss and accuracy before training and after each epoch"},
      {"--eval-split", &s.eval_split, "SHARE",
       "Or hold out this share of the data (default: the job's; none of tensors)"},
      {"--keep", &s.keep, "", "The epoch to save (default: the job's; with tensors the last)", false, {"best", "last"}},
      {"--epochs", &s.epochs, "N", "Passes over the data, in all (default: the job's; 1 with tensors)", false, {}, 1},
      {"--batch",
       &s.batch,
       "N",
       "Samples in a batch, over all workers (default: the job's; 32 with tensors)",
       false,
       {},
       1},
      {"--shares", &s.shares, "A,B",
       "Each worker's part of a batch, with --device cpu,cuda or under mpirun (default by their speeds)"},
      {"--accumulate", &trainer.accumulate, "N", "Batches for each step", false, {}, 1},
      {"--optimizer", &recipe.optimizer, "", "The optimizer", false, {"sgd", "adam", "adamw", "lion", "muon"}},
      {"--lr", &s.lr, "RATE",
       "The learning rate (default: the job's; with tensors 1e-4, but 1e-2 for sgd and 1e-5 for lion)"},
      {"--lr-for", &s.lr_for, "GLOB=RATE", "Another rate for the parameters that match; repeats"},
      {"--momentum", &recipe.momentum, "M", "Momentum for sgd"},
      {"--nesterov", &recipe.nesterov, "", "Use that momentum by Nesterov's method"},
      {"--weight-decay", &s.weight_decay, "W", "Weight decay (default 0.01 for adamw and muon, and otherwise 0)"},
      {"--weight-decay-for", &s.weight_decay_for, "GLOB=W", "Another decay for the parameters that match; repeats"},
      {"--warmup", &s.warmup, "STEPS", "Raise the learning rate linearly over these steps (default: the job's)"},
      {"--schedule",
       &s.schedule,
       "",
       "How the learning rate then falls to 0 (default: the job's)",
       false,
       {"constant", "cosine", "linear"}},
      {"--clip", &s.clip, "NORM", "Clip the gradients to this global norm; 0 is off (default 1, and 0 with tensors)"},
      {"--label-smoothing", &s.options.loss.label_smoothing, "E", "Spread this share of each label over all classes"},
      {"--seed", &s.seed, "N", "Seeds the split, the shuffling, dropout, a new head and LoRA"},
      {"--no-shuffle", &s.no_shuffle, "", "Take the samples in the file's order"},
      {"--no-dropout", &s.no_dropout, "", "Train the model as it is evaluated"},
      {"--no-augment", &s.no_augment, "", "Do not crop and flip pictures at random"},
      {"--train-only", &trainer.train_only, "GLOB",
       "Train only parameters whose name, node or module matches; repeats"},
      {"--freeze", &trainer.freeze, "GLOB", "Do not train these; repeats"},
      {"--unfreeze", &trainer.unfreeze, "GLOB", "Train these in full, even if they do not look like weights; repeats"},
      {"--lora",
       &trainer.lora.rank,
       "RANK",
       "Train low-rank updates of the matmul weights, quantized ones too",
       false,
       {},
       1},
      {"--lora-alpha", &s.lora_alpha, "A", "Scale those updates by A / RANK (default RANK)"},
      {"--new-head",
       &s.options.new_head,
       "N",
       "Replace the final linear layer by one with N outputs, or append one",
       false,
       {},
       1},
      {"--pool", &s.pool, "", "How a sequence becomes one row for the new head", false, {"mean", "first"}},
      {"--mask", &s.mask, "NAME",
       "The input that is nonzero where a position is pooled, or none (default: the model's mask)"},
      {"--padding-mask", &s.padding_mask, "NAME", "Or the input that is nonzero where a position is padding"},
      {"--channel-axis",
       &s.channel_axis,
       "",
       "The axis of the output that a new head reads (default: what the graph shows)",
       false,
       {"0", "1", "2", "3", "4", "-1"}},
      {"--update-statistics", &trainer.update_statistics, "", "Let batch norm use and follow the batches' statistics"},
      {"--local-statistics", &trainer.local_statistics, "", "Let each worker's batch norms use its own rows"},
      {"--recompute", &trainer.recompute, "", "Save memory by computing activations twice"},
      {"--checkpoint", &s.checkpoint, "DIR", "Keep a checkpoint here, and resume from it"},
      {"--checkpoint-every", &s.options.checkpoint_seconds, "SECONDS", "Also save within an epoch this often"},
      {"--log", &s.log, "FILE", "Write a line of JSON for each step"},
  }));
}

TrainOptions options_of(const TrainingSettings& settings) {
  TrainOptions options = settings.options;
  if (!holds_tensors(settings.data)) {
    options.data = settings.columns.options();
  } else if (const std::string target = settings.columns.tensor_target(); !target.empty()) {
    options.data.target = {target};
  }
  options.eval = settings.eval;
  complete(options.recipe, settings);
  complete(options.loss, settings);
  complete(options.head, settings);
  complete(options.trainer, settings);
  options.output = settings.output;
  options.adapter_output = settings.adapter_output;
  options.checkpoint = settings.checkpoint;
  check_usage(options, settings);
  return options;
}

Strings outputs_of(const TrainingSettings& settings) {
  Strings outputs{settings.adapter_output, settings.output};
  std::erase(outputs, "");
  return outputs;
}

/// A stored scalar is a constant unless it is named when loading, so these flags have a say there too.
Pipeline load_for_training(const TrainingSettings& settings) {
  const TrainerOptions& trainer = settings.options.trainer;
  Strings names = trainer.unfreeze;
  names.insert(names.end(), trainer.train_only.begin(), trainer.train_only.end());
  std::erase_if(names, [](const std::string& pattern) { return pattern.find_first_of("*?") != std::string::npos; });
  try {
    return load_pipeline(settings.model, settings.shared.for_model({.trainable = names}));
  } catch (const Error& error) {
    if (names.empty() || error.kind() != ErrorKind::InvalidArgument) throw;
    // One of them is an alias or a mistake, and the trainer will tell which.
    return load_pipeline(settings.model, settings.shared.for_model());
  }
}

}  // namespace cotan::cli
