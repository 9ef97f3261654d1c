// cotan train: fine-tunes an ONNX model on the tensors of a file, and saves it.
#include <cotan/onnx.h>
#include <cotan/parallel.h>
#include <cotan/tensor_files.h>
#include <fmt/core.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <fstream>

#include "training_data.h"
#include "training_report.h"
#include "training_settings.h"

namespace cotan::cli {
namespace {

/// Finds now what would otherwise fail only after the training.
void check_files(const TrainingSettings& settings) {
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

/// The first Ctrl-C or SIGTERM asks for a stop, and the second ends the process as usual.
std::stop_token stop_on_signals() {
  static std::stop_source source;  // nothing registers a callback, so a request is one atomic write
  struct sigaction action{};
  action.sa_handler = [](int) { source.request_stop(); };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
  return source.get_token();
}

void fit(Trainer& trainer, const Feeds& data, const Feeds& held_out, const TrainingSettings& settings, TrainingReport& report) {
  const std::stop_token stop = stop_on_signals();
  const auto evaluate = [&]() -> std::optional<Metrics> {
    if (held_out.empty()) return std::nullopt;
    const Metrics metrics = trainer.evaluate(held_out, {settings.batch, stop});
    return stop.stop_requested() ? std::nullopt : std::optional(metrics);
  };
  trainer.fit(data, {.epochs = 0, .batch = settings.batch});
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

void train(TrainingSettings& settings) {
  const OnlyFirstRankPrints quiet;
  check_settings(settings);
  check_files(settings);
  const Optimizer optimizer = optimizer_of(settings);
  const TrainerOptions options = trainer_options(settings);
  Func model = load_model(settings);

  const Feeds data = read_data(settings.data, model, settings);
  const Feeds held_out = settings.eval.empty() ? Feeds() : read_data(settings.eval, model, settings);
  model = with_head(model, settings, data);

  Trainer trainer(with_supplied_inputs(model, data), loss_of(settings), optimizer, options);
  TrainingReport report(trainer, this_rank() == 0 ? settings.log : "", settings.shared.json);
  fit(trainer, data, held_out, settings, report);

  if (report.skipped_every_step())
    throw JobError(ErrorKind::InvalidArgument, "every step was skipped as not finite, so nothing was saved");
  if (this_rank() > 0) return;
  if (!settings.output.empty()) save(model, trainer.weights(), settings.output);  // with all of its inputs again
  report.finish(settings.output);
}

}  // namespace

Verb train_verb() {
  auto settings = std::make_shared<TrainingSettings>();
  return {.name = "train",
          .summary = "Fine-tune a model on your data, and save it",
          .example = "cotan train model.onnx --data train.npz --target labels --loss cross-entropy --output tuned.onnx",
          .flags = settings->shared.after(flags_of(*settings)),
          .run = [settings] { train(*settings); }};
}

}  // namespace cotan::cli
