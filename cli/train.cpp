// cotan train: runs a `Tuning`, prints what it tells, and turns signals into a stop that keeps the work.
#include <cotan/parallel.h>
#include <fmt/core.h>

#include <atomic>
#include <csignal>

#include "run_files.h"
#include "training_report.h"
#include "training_settings.h"

namespace cotan::cli {
namespace {

std::atomic<int> stop_signal = 0;

std::stop_source& stop_source() {
  static std::stop_source source;  // nothing registers a callback, so a request is one atomic write
  return source;
}

/// The first Ctrl-C or SIGTERM asks for a stop, and the second ends the process as usual. A hang-up asks however often
/// it comes, since both the terminal and the shell send one, unless `nohup` has had it ignored.
void stop_on_signals() {
  struct sigaction action{}, hangup{};
  action.sa_handler = [](int signal) {
    stop_signal = signal;
    stop_source().request_stop();
  };
  action.sa_flags = SA_RESTART;
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaction(SIGHUP, &action, nullptr);
  action.sa_flags |= SA_RESETHAND;
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
}

/// Throws if an output would take the place of another file of the run.
void check_files(const TrainingSettings& settings) {
  check_log(settings.log);
  RunFiles files;
  files.reads_model(settings.model);
  files.reads_adapter(settings.shared.adapter);
  files.reads("--data", settings.data);
  files.reads("--eval", settings.eval);
  if (!settings.checkpoint.empty())
    files.writes("the checkpoint", std::filesystem::path(settings.checkpoint) / "checkpoint.safetensors");
  files.writes("--log", settings.log);
  files.writes("--adapter-output", settings.adapter_output);
  settings.output.ends_with(".onnx") ? files.writes_model("--output", settings.output)
                                     : files.writes("--output", settings.output);
}

/// One run, which leaves its training in some file whatever goes wrong around it.
class Training {
 public:
  Training(const TrainingSettings& settings, const TrainOptions& options)
      : settings_(settings),
        tuning_(load_for_training(settings), settings.data, with_listeners(options)),
        report_(tuning_, settings) {}

  void run() {
    stop_on_signals();
    report_.announce();
    try {
      if (!tuning_.run()) {
        throw JobError(ErrorKind::InvalidArgument,
                       fmt::format("interrupted after step {}{}", tuning_.trainer().steps(), keep_training()));
      }
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::BadFile || !report_.has_steps()) throw;
      throw JobError(error.kind(), error.what() + keep_training());
    }
    if (this_rank() == 0) finish();
  }

 private:
  /// Only remarks come before the run, and so before `report_` is there.
  TrainOptions with_listeners(TrainOptions options) {
    options.stop = stop_source().get_token();
    options.on_remark = say;
    options.on_warning = [this](const std::string& message) { report_.warn(message); };
    options.on_start = [this](const Metrics& held_out) { report_.baseline(held_out); };
    options.on_step = [this](const StepReport& step) { report_.step(step); };
    options.on_epoch = [this](const EpochReport& epoch) { report_.epoch(epoch); };
    return options;
  }

  /// For a run that cannot reach its end. Gives what its message should end with.
  std::string keep_training() const {
    if (settings_.checkpoint.empty()) {
      const bool is_wanted = !outputs_of(settings_).empty() && stop_signal != SIGINT && report_.has_steps();
      return "; with --checkpoint a run can be resumed" + (is_wanted ? rescued() : "");
    }
    return tuning_.report().lacks_checkpoint ? rescued() : "; the same command resumes from the checkpoint";
  }
  std::string rescued() const { return this_rank() == 0 ? ". " + tuning_.rescue() : ""; }

  void finish() {
    report_.end_steps();
    tuning_.save();
    report_.finish();
    const TuningReport& result = tuning_.report();
    Strings missing;
    if (report_.lost_log()) missing.emplace_back("--log");
    if (result.lost_held_out) missing.emplace_back("--eval");
    if (result.lacks_checkpoint) missing.emplace_back("its last checkpoint");
    if (missing.empty()) return;
    const std::string message = "the training has finished, but without " + join(missing, " and ");
    const Strings outputs = outputs_of(settings_);
    if (!outputs.empty()) throw std::runtime_error(message + ". It is saved in " + join(outputs, " and "));
    throw std::runtime_error(message + (result.lacks_checkpoint ? rescued() : ""));
  }

  const TrainingSettings& settings_;
  Tuning tuning_;
  TrainingReport report_;
};

void run_train(const TrainingSettings& settings) {
  const OnlyFirstRankPrints quiet;
  const TrainOptions options = options_of(settings);
  if (this_rank() == 0) check_files(settings);  // the others write nothing
  Training(settings, options).run();
}

}  // namespace

Verb train_verb() {
  auto settings = std::make_shared<TrainingSettings>();
  return {.name = "train",
          .summary = "Fine-tune a model on your data, and save it",
          .example = "cotan train hf:OWNER/NAME --data reviews.csv --text review --target topic --output topics.onnx",
          .flags = flags_of(*settings),
          .run = [settings] { run_train(*settings); }};
}

}  // namespace cotan::cli
