// cotan train: fine-tunes an ONNX model on the tensors of a file, and saves it.
#include <cotan/layers.h>
#include <cotan/onnx.h>
#include <cotan/parallel.h>
#include <cotan/tensor_files.h>
#include <fmt/core.h>
#include <unistd.h>

#include <charconv>
#include <cmath>
#include <csignal>
#include <fstream>

#include "shared_flags.h"
#include "training_data.h"
#include "training_report.h"

namespace cotan::cli {
namespace {

struct Settings {
  std::string model, data, eval, target, output, log, checkpoint, pool, shares;
  std::string loss = "cross-entropy", optimizer = "adamw", schedule = "constant";
  std::string lr, weight_decay;  ///< Text, since 0 is not the same as the optimizer's default.
  int64_t epochs = 1, batch = 32, seed = 0, new_head = 0;
  double momentum = 0, label_smoothing = 0, lora_alpha = 0, checkpoint_seconds = FitOptions().checkpoint_seconds;
  bool no_shuffle = false, nesterov = false;
  TrainerOptions trainer;
  SharedFlags shared;
};

void require_usage(bool condition, const std::string& message) {
  if (!condition) throw UsageError(message);
}

double number_or(const std::string& text, std::string_view flag, double fallback) {
  if (text.empty()) return fallback;
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  require_usage(error == std::errc() && end == text.data() + text.size() && std::isfinite(number) && number >= 0,
                fmt::format("{} takes a number of at least 0, not \"{}\"", flag, text));
  return number;
}

/// The default rates are for fine-tuning, and so below the library's.
Optimizer optimizer_of(const Settings& settings) {
  const auto tuned = [&](auto optimizer, double lr) -> Optimizer {
    optimizer.lr = number_or(settings.lr, "--lr", lr);
    optimizer.weight_decay = number_or(settings.weight_decay, "--weight-decay", optimizer.weight_decay);
    return optimizer;
  };
  if (settings.optimizer == "sgd")
    return tuned(SGD{.momentum = settings.momentum, .nesterov = settings.nesterov}, 1e-2);
  if (settings.optimizer == "adam") return tuned(Adam{}, 1e-4);
  if (settings.optimizer == "lion") return tuned(Lion{}, 1e-5);
  if (settings.optimizer == "muon") return tuned(Muon{}, 1e-4);
  return tuned(AdamW{}, 1e-4);
}

Loss loss_of(const Settings& settings) {
  if (settings.loss == "mse") return mse_loss(settings.target);
  if (settings.loss == "bce") return bce_loss(settings.target);
  const CrossEntropyLossOptions options{.label_smoothing = settings.label_smoothing};
  return settings.loss == "next-token" ? next_token_loss(settings.target, options)
                                       : cross_entropy_loss(settings.target, options);
}

TrainerOptions trainer_options(const Settings& settings) {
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

/// Without --pool, targets that are one for each sample call for the mean, and those for each token for none.
Pooling pooling_of(const Settings& settings, const Tensor& target) {
  if (!settings.pool.empty()) return settings.pool == "mean" ? Pooling::Mean : Pooling::First;
  const Shape& shape = target.shape();
  const bool has_class_axis = settings.loss == "mse" || settings.loss == "bce" || is_float(target.dtype());
  const bool is_one_row = shape.rank() == 2 && (shape[1] == 1 || (has_class_axis && shape[1] == settings.new_head));
  return shape.rank() <= 1 || is_one_row ? Pooling::Mean : Pooling::None;
}

/// Finds now what would otherwise be ignored, or fail only after the training.
void check_settings(const Settings& settings) {
  require_usage(!settings.target.empty(), "--target is required: the entry of the data that the model should predict");
  require_usage(settings.pool.empty() || settings.new_head > 0, "--pool needs --new-head");
  require_usage(settings.lora_alpha == 0 || settings.trainer.lora.rank > 0, "--lora-alpha needs --lora");
  require_usage(settings.momentum == 0 || settings.optimizer == "sgd", "--momentum needs --optimizer sgd");
  require_usage(!settings.nesterov || settings.momentum > 0, "--nesterov needs --momentum");
  require_usage(settings.label_smoothing == 0 || settings.loss == "cross-entropy" || settings.loss == "next-token",
                "--label-smoothing needs --loss cross-entropy or next-token");
  require_usage(settings.shared.shapes.empty(), "train takes its shapes from the data, and not from --shape");
  if (this_rank() > 0) return;  // it writes nothing
  if (std::filesystem::is_regular_file(settings.log)) {
    const int first = std::ifstream(settings.log).get();
    require_usage(first == '{' || first == EOF,
                  fmt::format("--log would overwrite {}, which is not a log", settings.log));
  }
  if (settings.output.empty()) return;
  const std::filesystem::path output = std::filesystem::absolute(settings.output);
  require_usage(output.extension() == ".onnx" || output.extension() == ".safetensors",
                "--output must end in .onnx, or in .safetensors for the changed weights alone");
  if (std::filesystem::is_directory(output) || access(output.parent_path().c_str(), W_OK | X_OK) != 0) {
    throw Error(ErrorKind::BadFile, settings.output + ": cannot be written; does its folder exist?");
  }
}

/// A stored scalar is a constant unless it is named when loading, so these flags have a say there too.
Func load_model(const Settings& settings) {
  Strings names = settings.trainer.unfreeze;
  names.insert(names.end(), settings.trainer.train_only.begin(), settings.trainer.train_only.end());
  std::erase_if(names, [](const std::string& pattern) { return pattern.find_first_of("*?") != std::string::npos; });
  try {
    return load_onnx(settings.model, {.trainable = names});
  } catch (const Error& error) {
    if (names.empty() || error.kind() != ErrorKind::InvalidArgument) throw;
    return load_onnx(settings.model);  // one of them is an alias or a mistake, and the trainer will tell which
  }
}

/// The first Ctrl-C or SIGTERM asks for a stop, and the second ends the process as usual.
std::stop_token stop_on_signals() {
  static std::stop_source source;  // nothing registers a callback, so a request is one atomic write
  struct sigaction action{};
  action.sa_handler = [](int) { source.request_stop(); };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
  return source.get_token();
}

/// Tries the rows that have the lowest and the highest target, so that a bad one is found now and not hours in.
void check_targets(Trainer& trainer, const Feeds& data, const Settings& settings) {
  if (settings.loss == "mse") return;
  const Tensor target = find_entry(data, settings.target);
  struct Extreme {
    double value;
    int64_t row = 0;
  } low{HUGE_VAL}, high{-HUGE_VAL};
  for (int64_t row = 0; row < target.shape()[0]; ++row) {
    for (const double value : target.rows(row, row + 1).to_vector<double>()) {
      if (value < low.value && value != CrossEntropyLossOptions().ignore_index) low = {value, row};
      if (value > high.value) high = {value, row};
    }
  }
  for (const auto& [value, row] : {low, high}) {
    const std::string place = fmt::format("{}, row {} of \"{}\"", settings.data, row, settings.target);
    if (settings.loss == "bce" && (value < 0 || value > 1)) {
      throw JobError(ErrorKind::InvalidArgument,
                     fmt::format("{}: bce takes targets from 0 to 1, not {}", place, value));
    }
    Feeds sample;
    for (const Feed& entry : data) sample.push_back({entry.name, entry.value.tensor.rows(row, row + 1)});
    try {
      trainer.evaluate(sample);
    } catch (const Error& error) {  // in which all ranks share
      throw JobError(error.kind(), fmt::format("{}: {}", place, error.what()));
    }
  }
}

void fit(Trainer& trainer, const Feeds& data, const Feeds& held_out, const Settings& settings, TrainingReport& report) {
  const std::stop_token stop = stop_on_signals();
  const auto evaluate = [&]() -> std::optional<Metrics> {
    if (held_out.empty()) return std::nullopt;
    const Metrics metrics = trainer.evaluate(held_out, {settings.batch, stop});
    return stop.stop_requested() ? std::nullopt : std::optional(metrics);
  };
  trainer.fit(data, {.epochs = 0, .batch = settings.batch});
  check_targets(trainer, data, settings);
  report.announce();
  if (const std::optional<Metrics> before = evaluate()) report.baseline(*before);
  const bool finished = trainer.fit(data, {.epochs = settings.epochs,
                                           .batch = settings.batch,
                                           .shuffle = !settings.no_shuffle,
                                           .checkpoint = settings.checkpoint,
                                           .checkpoint_seconds = settings.checkpoint_seconds,
                                           .stop = stop,
                                           .on_step = [&](const Progress& progress) { report.step(progress); },
                                           .on_epoch =
                                               [&](const Progress& progress) {
                                                 report.catch_up();
                                                 report.epoch(progress, evaluate());
                                               }});
  report.catch_up();
  if (finished) return;
  throw JobError(ErrorKind::InvalidArgument,
                 fmt::format("interrupted after step {}; {}", trainer.steps(),
                             settings.checkpoint.empty() ? "with --checkpoint a run can be resumed"
                                                         : "the same command resumes from the checkpoint"));
}

/// Saves the tuned model, or if that cannot be done the weights, so that the training is not lost.
void save(const Func& model, const Feeds& weights, const std::string& output) {
  TensorFile file;
  for (const auto& [name, value] : weights) {
    const std::vector<float> numbers = value.tensor.to_vector<float>();
    if (!std::all_of(numbers.begin(), numbers.end(), [](float number) { return std::isfinite(number); })) {
      throw std::runtime_error(
          fmt::format("training has made \"{}\" not finite, so nothing was saved; try --clip", name));
    }
    file.tensors[name] = value.tensor;
  }
  if (output.ends_with(".safetensors")) return save_tensors(file, output);
  try {
    save_onnx(model.with_params(weights), output);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::BadFile) throw;
    save_tensors(file, output + ".safetensors");
    throw Error(error.kind(), fmt::format("{}. The tuned weights are in {}.safetensors", error.what(), output));
  }
}

void train(Settings& settings) {
  const OnlyFirstRankPrints quiet;
  if (settings.target.empty() && settings.loss == "next-token") settings.target = "input_ids";
  check_settings(settings);
  const Optimizer optimizer = optimizer_of(settings);
  const TrainerOptions options = trainer_options(settings);
  Func model = load_model(settings);

  const Strings also = settings.loss == "next-token" ? Strings{"attention_mask"} : Strings{};
  const auto read = [&](const std::string& path) { return read_training_data(path, model, settings.target, also); };
  const Feeds data = read(settings.data);
  const Feeds held_out = settings.eval.empty() ? Feeds() : read(settings.eval);
  if (settings.new_head > 0) {
    model = with_new_head(model, settings.new_head,
                          {pooling_of(settings, find_entry(data, settings.target)), options.seed});
  }

  Trainer trainer(with_supplied_inputs(model, data), loss_of(settings), optimizer, options);
  TrainingReport report(trainer, this_rank() == 0 ? settings.log : "", settings.shared.json);
  fit(trainer, data, held_out, settings, report);

  if (report.skipped_every_step())
    throw JobError(ErrorKind::InvalidArgument, "every step was skipped as not finite, so nothing was saved");
  if (this_rank() > 0) return;
  if (!settings.output.empty()) save(model, trainer.weights(), settings.output);  // with all of its inputs again
  report.finish(settings.output);
}

std::vector<Flag> flags_of(Settings& s) {
  TrainerOptions& trainer = s.trainer;
  return {
      {"MODEL", &s.model, "FILE", "The ONNX model", true},
      {"--data", &s.data, "FILE", "An npz or safetensors file with a row of each input and the target for each sample",
       true},
      {"--target", &s.target, "NAME", "The entry of the data to predict; input_ids for next-token"},
      {"--loss",
       &s.loss,
       "",
       "The loss on the model's first output",
       false,
       {"cross-entropy", "next-token", "mse", "bce"}},
      {"--output", &s.output, "FILE", "The tuned model as .onnx, or its changed weights as .safetensors"},
      {"--eval", &s.eval, "FILE", "Held-out data, for loss and accuracy before training and after each epoch"},
      {"--epochs", &s.epochs, "N", "Passes over the data, in all", false, {}, 1},
      {"--batch", &s.batch, "N", "Samples in a batch, over all workers", false, {}, 1},
      {"--shares", &s.shares, "A,B",
       "Each worker's part of a batch, with --device cpu,cuda or under mpirun (default by their speeds)"},
      {"--accumulate", &trainer.accumulate, "N", "Batches for each step", false, {}, 1},
      {"--optimizer", &s.optimizer, "", "The optimizer", false, {"sgd", "adam", "adamw", "lion", "muon"}},
      {"--lr", &s.lr, "RATE", "The learning rate (default 1e-4; 1e-2 for sgd and 1e-5 for lion)"},
      {"--momentum", &s.momentum, "M", "Momentum for sgd"},
      {"--nesterov", &s.nesterov, "", "Use that momentum by Nesterov's method"},
      {"--weight-decay", &s.weight_decay, "W", "Weight decay (default 0.01 for adamw and muon, and otherwise 0)"},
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
       "Train low-rank updates of the matmul weights, merged on save",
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
      {"--update-statistics", &trainer.update_statistics, "", "Let batch norm use and follow the batches' statistics"},
      {"--recompute", &trainer.recompute, "", "Save memory by computing activations twice"},
      {"--checkpoint", &s.checkpoint, "DIR", "Keep a checkpoint here, and resume from it"},
      {"--checkpoint-every", &s.checkpoint_seconds, "SECONDS", "Also save within an epoch this often"},
      {"--log", &s.log, "FILE", "Write a line of JSON for each step"},
  };
}

}  // namespace

Verb train_verb() {
  auto settings = std::make_shared<Settings>();
  return {.name = "train",
          .summary = "Fine-tune a model on your data, and save it",
          .example = "cotan train model.onnx --data train.npz --target labels --loss cross-entropy --output tuned.onnx",
          .flags = settings->shared.after(flags_of(*settings)),
          .run = [settings] { train(*settings); }};
}

}  // namespace cotan::cli
