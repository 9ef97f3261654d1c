#include "training_settings.h"

#include <cotan/layers.h>
#include <fmt/core.h>

#include <charconv>
#include <cmath>

#include "inputs.h"
#include "terminal.h"
#include "training_data.h"

namespace cotan::cli {
namespace {

double number_or(const std::string& text, std::string_view flag, double fallback) {
  if (text.empty()) return fallback;
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  require_usage(error == std::errc() && end == text.data() + text.size() && std::isfinite(number) && number >= 0,
                fmt::format("{} takes a number of at least 0, not \"{}\"", flag, text));
  return number;
}

std::pair<std::string, double> pattern_and_number(const std::string& text, std::string_view flag) {
  const size_t sign = text.rfind('=');
  require_usage(sign != std::string::npos && sign > 0 && sign + 1 < text.size(),
                fmt::format("{} takes a pattern and a number, such as '*.bias=0', not \"{}\"", flag, text));
  return {text.substr(0, sign), number_or(text.substr(sign + 1), flag, 0)};
}

Optimizer chosen_optimizer(const TrainingSettings& settings) {
  const auto tuned = [&](auto optimizer) -> Optimizer {
    optimizer.lr = number_or(settings.lr, "--lr", optimizer.lr);
    optimizer.weight_decay = number_or(settings.weight_decay, "--weight-decay", optimizer.weight_decay);
    return optimizer;
  };
  if (settings.optimizer == "sgd") return tuned(SGD{.momentum = settings.momentum, .nesterov = settings.nesterov});
  if (settings.optimizer == "adam") return tuned(Adam{});
  if (settings.optimizer == "lion") return tuned(Lion{});
  if (settings.optimizer == "muon") return tuned(Muon{});
  return tuned(AdamW{});
}

std::optional<Scores> scores_of(const std::string& name) {
  if (name == "logits") return Scores::Logits;
  if (name == "probabilities") return Scores::Probabilities;
  if (name == "log-probabilities") return Scores::LogProbabilities;
  return std::nullopt;
}

/// Without --pool, targets that are one for each sample call for the mean, and those for each token for none.
Pooling pooling_of(const TrainingSettings& settings, const Tensor& target) {
  if (!settings.pool.empty()) return settings.pool == "mean" ? Pooling::Mean : Pooling::First;
  const Shape& shape = target.shape();
  const bool has_class_axis = settings.loss == "mse" || settings.loss == "bce" || is_float(target.dtype());
  const int64_t each = shape.rank() == 0 ? 1 : shape.with(0, 1).element_count();
  const bool is_one_row = shape.rank() == 2 && has_class_axis && each == settings.new_head;
  return each == 1 || is_one_row ? Pooling::Mean : Pooling::None;
}

}  // namespace

std::vector<Flag> flags_of(TrainingSettings& settings) {
  TrainingSettings& s = settings;
  TrainerOptions& trainer = s.trainer;
  return {
      model_argument(s.model),
      {"--data", &s.data, "FILE",
       "An npz, safetensors or GGUF file with a row of each input and the target for each sample", true},
      {"--target", &s.target, "NAME", "The entry of the data to predict; input_ids for next-token"},
      {"--loss",
       &s.loss,
       "",
       "The loss on the first output that can be trained",
       false,
       {"cross-entropy", "next-token", "mse", "bce"}},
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
      {"--output", &s.output, "FILE", "The tuned model as .onnx, or its changed weights as .safetensors"},
      {"--eval", &s.eval, "FILE", "Held-out data, for loss and accuracy before training and after each epoch"},
      {"--epochs", &s.epochs, "N", "Passes over the data, in all", false, {}, 1},
      {"--batch", &s.batch, "N", "Samples in a batch, over all workers", false, {}, 1},
      {"--shares", &s.shares, "A,B",
       "Each worker's part of a batch, with --device cpu,cuda or under mpirun (default by their speeds)"},
      {"--accumulate", &trainer.accumulate, "N", "Batches for each step", false, {}, 1},
      {"--optimizer", &s.optimizer, "", "The optimizer", false, {"sgd", "adam", "adamw", "lion", "muon"}},
      {"--lr", &s.lr, "RATE", "The learning rate (default 1e-4; 1e-2 for sgd and 1e-5 for lion)"},
      {"--lr-for", &s.lr_for, "GLOB=RATE", "Another rate for the parameters that match; repeats"},
      {"--momentum", &s.momentum, "M", "Momentum for sgd"},
      {"--nesterov", &s.nesterov, "", "Use that momentum by Nesterov's method"},
      {"--weight-decay", &s.weight_decay, "W", "Weight decay (default 0.01 for adamw and muon, and otherwise 0)"},
      {"--weight-decay-for", &s.weight_decay_for, "GLOB=W", "Another decay for the parameters that match; repeats"},
      {"--warmup", &trainer.schedule.warmup_steps, "STEPS", "Raise the learning rate linearly over these steps"},
      {"--schedule", &s.schedule, "", "How the learning rate then falls to 0", false, {"constant", "cosine", "linear"}},
      {"--clip", &trainer.clip_norm, "NORM", "Clip the gradients to this global norm"},
      {"--label-smoothing", &s.label_smoothing, "E", "Spread this share of each label over all classes"},
      {"--seed", &s.seed, "N", "Seeds the shuffling, a new head and LoRA"},
      {"--no-shuffle", &s.no_shuffle, "", "Take the samples in the file's order"},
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
       &s.new_head,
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
      {"--checkpoint-every", &s.checkpoint_seconds, "SECONDS", "Also save within an epoch this often"},
      {"--log", &s.log, "FILE", "Write a line of JSON for each step"},
  };
}

void check_settings(TrainingSettings& settings) {
  if (settings.target.empty() && settings.loss == "next-token") settings.target = "input_ids";
  require_usage(!settings.target.empty(), "--target is required: the entry of the data that the model should predict");
  const auto needs_head = [&](const std::string& given, std::string_view flag) {
    require_usage(given.empty() || settings.new_head > 0, fmt::format("{} needs --new-head", flag));
  };
  needs_head(settings.pool, "--pool");
  needs_head(settings.mask, "--mask");
  needs_head(settings.padding_mask, "--padding-mask");
  needs_head(settings.channel_axis, "--channel-axis");
  require_usage(settings.lora_alpha == 0 || settings.trainer.lora.rank > 0, "--lora-alpha needs --lora");
  require_usage(settings.momentum == 0 || settings.optimizer == "sgd", "--momentum needs --optimizer sgd");
  require_usage(!settings.nesterov || settings.momentum > 0, "--nesterov needs --momentum");
  const auto needs_classes = [&](bool is_given, std::string_view flag) {
    require_usage(!is_given || settings.loss == "cross-entropy" || settings.loss == "next-token",
                  fmt::format("{} needs --loss cross-entropy or next-token", flag));
  };
  needs_classes(settings.label_smoothing != 0, "--label-smoothing");
  needs_classes(!settings.class_axis.empty(), "--class-axis");
  needs_classes(!settings.shift.empty(), "--shift");
  require_usage(settings.scores.empty() || settings.loss != "mse", "--scores means nothing to --loss mse");
  require_usage(settings.shared.shapes.empty(), "train takes its shapes from the data, and not from --shape");
}

/// A stored scalar is a constant unless it is named when loading, so these flags have a say there too.
Func load_for_training(const TrainingSettings& settings) {
  Strings names = settings.trainer.unfreeze;
  names.insert(names.end(), settings.trainer.train_only.begin(), settings.trainer.train_only.end());
  std::erase_if(names, [](const std::string& pattern) { return pattern.find_first_of("*?") != std::string::npos; });
  try {
    return load_model(settings.model, settings.shared.for_model({.trainable = names}));
  } catch (const Error& error) {
    if (names.empty() || error.kind() != ErrorKind::InvalidArgument) throw;
    // One of them is an alias or a mistake, and the trainer will tell which.
    return load_model(settings.model, settings.shared.for_model());
  }
}

Feeds read_data(const std::string& path, const Func& model, const TrainingSettings& settings) {
  const std::vector<InputSpec> inputs = model.inputs();
  Strings also;
  if (settings.loss == "next-token" || settings.new_head > 0) also.emplace_back("attention_mask");
  also.insert(also.end(), {settings.mask, settings.padding_mask});
  if (settings.loss == "next-token" && find_named(inputs, settings.target)) also.emplace_back("labels");
  return read_training_data(path, model, settings.target, also);
}

Func with_head(const Func& model, const TrainingSettings& settings, const Feeds& data) {
  if (settings.new_head == 0) return model;
  HeadOptions options{.pooling = pooling_of(settings, find_entry(data, settings.target)),
                      .seed = static_cast<uint64_t>(settings.seed),
                      .loss = loss_of(settings).kind};
  if (!settings.mask.empty()) options.mask = settings.mask == "none" ? "" : settings.mask;
  if (!settings.padding_mask.empty()) options.padding_mask = settings.padding_mask;
  if (!settings.channel_axis.empty()) options.channel_axis = std::stoi(settings.channel_axis);

  // The data may mark padding for a model that takes no mask. The head then takes it.
  const std::vector<InputSpec> inputs = model.inputs();
  const auto is_mask = [](const InputSpec& input) { return input.name.find("mask") != std::string::npos; };
  if (!options.mask && !options.padding_mask && find_entry(data, "attention_mask") &&
      std::ranges::none_of(inputs, is_mask))
    options.mask = "attention_mask";
  const std::string mask = options.padding_mask.value_or(options.mask.value_or(""));
  const bool is_new = !mask.empty() && !find_named(inputs, mask);
  require_usage(!is_new || find_entry(data, mask),
                fmt::format("neither the model nor the data has the mask \"{}\"", mask));
  Func headed = with_new_head(model, settings.new_head, options);
  if (is_new && headed.inputs().size() > inputs.size())
    say(fmt::format("the new head adds the input {}, so as not to pool padding (--mask none pools it)", mask));
  return headed;
}

void drop_unused_masks(Feeds& data, const Func& model, const TrainingSettings& settings) {
  if (settings.new_head == 0) return;
  const std::vector<InputSpec> inputs = model.inputs();
  std::erase_if(data, [&](const Feed& entry) {
    const bool is_mask = entry.name == settings.mask || entry.name == settings.padding_mask ||
                         (entry.name == "attention_mask" && settings.loss != "next-token");
    return is_mask && entry.name != settings.target && !find_named(inputs, entry.name);
  });
}

Optimizer optimizer_of(const TrainingSettings& settings) {
  Optimizer optimizer = chosen_optimizer(settings);
  for (const std::string& text : settings.lr_for) {
    const auto [pattern, rate] = pattern_and_number(text, "--lr-for");
    optimizer = optimizer.with_lr(pattern, rate);
  }
  for (const std::string& text : settings.weight_decay_for) {
    const auto [pattern, decay] = pattern_and_number(text, "--weight-decay-for");
    optimizer = optimizer.with_weight_decay(pattern, decay);
  }
  return optimizer;
}

Loss loss_of(const TrainingSettings& settings) {
  if (settings.loss == "mse") return mse_loss(settings.target);
  if (settings.loss == "bce") return bce_loss(settings.target, {scores_of(settings.scores)});
  CrossEntropyLossOptions options{.label_smoothing = settings.label_smoothing, .scores = scores_of(settings.scores)};
  if (!settings.class_axis.empty()) options.class_axis = std::stoi(settings.class_axis);
  if (!settings.shift.empty()) options.shift = settings.shift == "yes";
  return settings.loss == "next-token" ? next_token_loss(settings.target, options)
                                       : cross_entropy_loss(settings.target, options);
}

TrainerOptions trainer_options(const TrainingSettings& settings) {
  const std::vector<Session> sessions = settings.shared.sessions();
  TrainerOptions options = settings.trainer;
  if (sessions.size() == 1) {
    options.device = sessions[0].device();
  } else {
    for (const Session& session : sessions) options.devices.push_back(session.device());
  }
  options.policy = sessions[0].policy();
  options.threads = static_cast<int>(settings.shared.threads);  // 0 lets the workers divide the cores
  for (const std::string& share : settings.shares.empty() ? Strings() : split(settings.shares, ',')) {
    require_usage(!share.empty(), "--shares takes a number for each worker, such as 1,3");
    options.shares.push_back(number_or(share, "--shares", 0));
  }
  options.seed = settings.seed;
  if (settings.lora_alpha > 0) options.lora.alpha = settings.lora_alpha;
  if (settings.schedule != "constant")
    options.schedule.decay = settings.schedule == "cosine" ? Decay::Cosine : Decay::Linear;
  return options;
}

}  // namespace cotan::cli
