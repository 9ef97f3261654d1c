// cotan train: fine-tunes an ONNX model on the tensors of a file, and saves it.
#include <cotan/parallel.h>
#include <fmt/core.h>

#include <atomic>
#include <csignal>

#include "training_data.h"
#include "training_output.h"
#include "training_report.h"

namespace cotan::cli {
namespace {

std::atomic<int> stop_signal = 0;

/// The first Ctrl-C or SIGTERM asks for a stop, and the second ends the process as usual. A hang-up asks however often
/// it comes, since both the terminal and the shell send one, unless `nohup` has had it ignored.
std::stop_token stop_on_signals() {
  static std::stop_source source;  // nothing registers a callback, so a request is one atomic write
  struct sigaction action{}, hangup{};
  action.sa_handler = [](int signal) {
    stop_signal = signal;
    source.request_stop();
  };
  action.sa_flags = SA_RESTART;
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaction(SIGHUP, &action, nullptr);
  action.sa_flags |= SA_RESETHAND;
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
  return source.get_token();
}

/// The library names the row of a bad target, and only the command knows its file.
void naming_rows_of(const std::string& path, const std::function<void()>& work) {
  try {
    work();
  } catch (const JobError& error) {
    if (!std::string_view(error.what()).starts_with("row ")) throw;
    throw JobError(error.kind(), fmt::format("{}, {}", path, error.what()));
  }
}

/// One run, which leaves its training in some file whatever goes wrong around it.
class Training {
 public:
  /// `model` is the one to save, with all of its inputs.
  Training(const TrainingSettings& settings, const Func& model, Trainer& trainer, Feeds held_out)
      : settings_(settings),
        model_(model),
        trainer_(trainer),
        held_out_(std::move(held_out)),
        report_(trainer, this_rank() == 0 ? settings.log : "", settings.shared.json) {}

  void run(const Feeds& data) {
    naming_rows_of(settings_.data, [&] {
      trainer_.fit(data, {.epochs = 0, .batch = settings_.batch, .checkpoint = settings_.checkpoint});
    });
    if (this_rank() == 0) check_planned_output(settings_, trainer_);
    report_.announce();
    naming_rows_of(settings_.eval, [&] {
      if (const std::optional<Metrics> before = evaluate()) report_.baseline(*before);
    });
    try {
      if (!fit(data)) throw JobError(ErrorKind::InvalidArgument, describe_stop());
    } catch (const Error& error) {
      report_.catch_up();
      if (error.kind() != ErrorKind::BadFile || !report_.has_steps()) throw;
      throw JobError(error.kind(), error.what() + keep_training());
    }
    if (this_rank() == 0) finish();
  }

 private:
  std::optional<Metrics> evaluate() {
    if (held_out_.empty()) return std::nullopt;
    const Metrics metrics = trainer_.evaluate(held_out_, {settings_.batch, stop_});
    return stop_.stop_requested() ? std::nullopt : std::optional(metrics);
  }

  void end_epoch(const Progress& progress) {
    report_.catch_up();
    std::optional<Metrics> metrics;
    try {
      metrics = evaluate();
    } catch (const Error& error) {
      report_.go_on_without("--eval", error);
      held_out_.clear();
    }
    report_.epoch(progress, metrics);
  }

  bool fit(const Feeds& data) {
    const auto warn = [&](const std::string& message) {
      report_.warn(message);
      if (report_.has_steps()) failed_checkpoint_step_ = trainer_.steps();
    };
    const bool is_finished = trainer_.fit(data, {.epochs = settings_.epochs,
                                                 .batch = settings_.batch,
                                                 .shuffle = !settings_.no_shuffle,
                                                 .checkpoint = settings_.checkpoint,
                                                 .checkpoint_seconds = settings_.checkpoint_seconds,
                                                 .stop = stop_,
                                                 .on_step = [&](const Progress& progress) { report_.step(progress); },
                                                 .on_epoch = [&](const Progress& progress) { end_epoch(progress); },
                                                 .on_warning = warn});
    report_.catch_up();
    return is_finished;
  }

  /// `fit` tries to save one however it ends.
  bool lacks_checkpoint() const { return failed_checkpoint_step_ == trainer_.steps(); }

  /// For a run that cannot reach its end. Gives what its message should end with.
  std::string keep_training() const {
    if (settings_.checkpoint.empty()) {
      const bool is_wanted = !settings_.output.empty() && stop_signal != SIGINT && report_.has_steps();
      return "; with --checkpoint a run can be resumed" + (is_wanted ? rescued() : "");
    }
    return lacks_checkpoint() ? rescued() : "; the same command resumes from the checkpoint";
  }
  std::string rescued() const { return this_rank() == 0 ? ". " + rescue(settings_, model_, trainer_) : ""; }
  std::string describe_stop() const {
    return fmt::format("interrupted after step {}", trainer_.steps()) + keep_training();
  }

  void finish() {
    report_.finish(settings_.output, settings_.output.empty() ? Feeds() : save_output(settings_, model_, trainer_));
    Strings missing = report_.given_up();
    if (lacks_checkpoint()) missing.emplace_back("its last checkpoint");
    if (missing.empty()) return;
    const std::string message = "the training has finished, but without " + join(missing, " and ");
    if (!settings_.output.empty()) throw std::runtime_error(message + ". It is saved in " + settings_.output);
    throw std::runtime_error(message + (lacks_checkpoint() ? rescued() : ""));
  }

  const TrainingSettings& settings_;
  const Func& model_;
  Trainer& trainer_;
  Feeds held_out_;
  TrainingReport report_;
  const std::stop_token stop_ = stop_on_signals();
  std::optional<int64_t> failed_checkpoint_step_;
};

void train(TrainingSettings& settings) {
  const OnlyFirstRankPrints quiet;
  check_settings(settings);
  if (this_rank() == 0) check_files(settings);  // the others write nothing
  const Optimizer optimizer = optimizer_of(settings);
  const TrainerOptions options = trainer_options(settings);
  Func model = load_for_training(settings);

  Feeds data = read_data(settings.data, model, settings);
  Feeds held_out = settings.eval.empty() ? Feeds() : read_data(settings.eval, model, settings);
  model = with_head(model, settings, data);
  for (Feeds* feeds : {&data, &held_out}) drop_unused_masks(*feeds, model, settings);

  Trainer trainer(with_supplied_inputs(model, data), loss_of(settings), optimizer, options);
  Training(settings, model, trainer, held_out).run(data);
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
