// A run of `train`: its steps and epochs as they are reported, the best epoch, and the verdict at the end.
#include <unistd.h>

#include <chrono>
#include <cmath>
#include <utility>

#include "cotan/parallel.h"
#include "formats/file.h"
#include "ir/fail.h"
#include "ops/weight_updates.h"
#include "platform/system.h"
#include "tuning/recipe.h"
#include "tuning/tuning_state.h"

namespace cotan {
namespace tuning {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kBetweenReads{250};  // an accelerator runs ahead of the host for this long
constexpr double kTieBreak = 1e-8;                       // less than one example's part of any accuracy

/// Lower is better. A classifier's held-out loss often rises while it still gains in accuracy, so that comes first.
double rating_of(const Metrics& metrics, const Task& task) {
  if (!std::isfinite(metrics.loss)) return std::numeric_limits<double>::max();
  if (!task.is_classifier || !metrics.accuracy) return metrics.loss;
  return 1 - *metrics.accuracy + kTieBreak * metrics.loss / (1 + metrics.loss);
}

std::string describe(const Metrics& metrics) {
  const std::string loss = fmt::format("loss {:.4f}", metrics.loss);
  return metrics.accuracy ? fmt::format("{}, accuracy {:.2f}%", loss, 100 * *metrics.accuracy) : loss;
}

/// One call of `Tuning::run`.
class Loop {
 public:
  explicit Loop(Tuning::State& state)
      : state_(state), options_(state.options), task_(state.task), trainer_(state.trainer), report_(state.report) {}

  bool run() {
    measure_before();
    epoch_ = {};
    bool is_finished = false;
    try {
      is_finished = task_.training.fit(trainer_, fit_options(), task_.recipe.augment);
    } catch (const Error&) {
      end_fit();
      throw;
    }
    end_fit();
    if (!is_finished) return false;
    report_.is_finished = true;
    report_.kept_epoch = kept_epoch();
    judge();
    return true;
  }

 private:
  bool keeps_best() const { return task_.recipe.keep == Keep::Best; }
  const std::optional<TaskData>& measured_data() const { return task_.held_out ? task_.held_out : task_.sample; }

  std::optional<Metrics> evaluate(const TaskData& data, const std::stop_token& stop) {
    const Metrics metrics = data.evaluate(trainer_, {*task_.recipe.batch, stop});
    return stop.stop_requested() ? std::nullopt : std::optional(metrics);
  }

  void measure_before() {
    if (measured_data()) before_ = evaluate(*measured_data(), options_.stop);
    if (!task_.held_out || !before_) return;
    report_.before = before_;
    if (options_.on_start) options_.on_start(*before_);
  }

  FitOptions fit_options() {
    FitOptions options{.epochs = *task_.recipe.epochs,
                       .batch = *task_.recipe.batch,
                       .shuffle = task_.recipe.shuffle,
                       .checkpoint = options_.checkpoint,
                       .checkpoint_seconds = options_.checkpoint_seconds,
                       .stop = options_.stop,
                       .on_step = [this](const Progress& progress) { take_step(progress); },
                       .on_epoch = [this](const Progress& progress) { end_epoch(progress); },
                       .on_warning = [this](const std::string& message) { pass_on(message); }};
    if (keeps_best()) options.rate_epoch = [this](const Progress& progress) { return rate(progress); };
    return options;
  }

  /// Once steps have been taken, all that `fit` warns of is a checkpoint that it could not save.
  void pass_on(const std::string& warning) {
    if (has_steps_) failed_checkpoint_step_ = trainer_.steps();
    state_.warn(warning);
  }

  void end_fit() {
    catch_up();
    report_.lacks_checkpoint = failed_checkpoint_step_ == trainer_.steps();
  }

  void take_step(const Progress& progress) {
    has_steps_ = true;
    unread_.push_back(progress);
    if (trainer_.device() == Device::Cpu || Clock::now() - read_at_ > kBetweenReads) catch_up();
  }

  /// Reads the results of the steps so far, which waits for the device.
  void catch_up() {
    for (const Progress& progress : std::exchange(unread_, {})) {
      const double loss = progress.result.loss();
      const bool is_skipped = progress.result.skipped();
      read_at_ = Clock::now();
      epoch_.samples += progress.samples;
      if (std::isfinite(loss)) {
        epoch_.loss += loss * static_cast<double>(progress.samples);
        epoch_.counted += progress.samples;
      }
      report_.losses.push_back(loss);
      report_.skipped_steps += is_skipped;
      if (!options_.on_step) continue;
      options_.on_step({progress.epoch, progress.step, progress.total_steps, progress.lr, loss, is_skipped, speed()});
    }
  }

  double speed() const {
    return static_cast<double>(epoch_.samples) / std::chrono::duration<double>(read_at_ - epoch_.start).count();
  }

  void measure_epoch() {
    catch_up();
    epoch_.held_out.reset();
    try {
      if (task_.held_out) epoch_.held_out = evaluate(*task_.held_out, options_.stop);
    } catch (const Error& error) {
      task_.held_out.reset();
      report_.lost_held_out = true;
      state_.warn(fmt::format("{}; going on without --eval", error.what()));
    }
  }

  /// Once nothing can be rated, later is better.
  double rate(const Progress& progress) {
    measure_epoch();
    return epoch_.held_out ? rating_of(*epoch_.held_out, task_) : -static_cast<double>(progress.epoch);
  }

  void end_epoch(const Progress& progress) {
    if (!keeps_best()) measure_epoch();
    const double loss = epoch_.counted > 0 ? epoch_.loss / static_cast<double>(epoch_.counted) : NAN;
    report_.epochs.push_back({progress.epoch, loss, speed(), epoch_.held_out});
    if (options_.on_epoch) options_.on_epoch(report_.epochs.back());
    epoch_ = {};
  }

  int64_t kept_epoch() const {
    const std::vector<double> ratings = trainer_.ratings();
    std::optional<int64_t> best;
    for (int64_t epoch = 0; keeps_best() && epoch < std::ssize(ratings); ++epoch)
      if (!std::isnan(ratings[epoch]) && (!best || ratings[epoch] < ratings[*best])) best = epoch;
    return best ? *best + 1 : *task_.recipe.epochs;
  }

  std::optional<Metrics> measure_kept() {
    const auto kept = std::ranges::find(report_.epochs, report_.kept_epoch, &EpochReport::epoch);
    return kept != report_.epochs.end() && kept->held_out ? kept->held_out : evaluate(*measured_data(), {});
  }

  /// The figures for each class, or for each target.
  void add_details(Evaluation& after) const {
    if (report_.objective != Objective::Classes && report_.objective != Objective::Numbers) return;
    const TrainerOptions& settings = options_.trainer;
    const Session device = Session(trainer_.device()).with_policy(settings.policy).with_threads(settings.threads);
    Evaluation found = cotan::evaluate(task_.model.with_params(trainer_.weights()), *measured_data()->examples(),
                                       {.device = device, .batch = *task_.recipe.batch});
    after.classes = std::move(found.classes);
    after.targets = std::move(found.targets);
  }

  /// A new head guesses, so a ruined classifier may well be right more often than it was.
  bool is_worse(const Metrics& before, const Evaluation& after) const {
    const bool only_guesses = !after.classes.empty() && after.accuracy <= chance_of(after);
    return rating_of({after.loss, after.accuracy}, task_) > rating_of(before, task_) ||
           (only_guesses && after.loss > before.loss);
  }

  /// Nothing that fails here may cost the training.
  void judge() try {
    if (!measured_data()) return;
    const Metrics after = *measure_kept();
    report_.after = {after.loss, after.accuracy};
    add_details(*report_.after);
    report_.is_worse = before_ && is_worse(*before_, *report_.after);
    if (!report_.is_worse) return;
    state_.warn(
        fmt::format("the model ends worse than it began, on the {} data: {}, against {} before. Try a lower --lr",
                    task_.held_out ? "held-out" : "training", describe(after), describe(*before_)));
  } catch (const std::exception& error) {
    state_.warn(fmt::format("the tuned model could not be measured: {}", error.what()));
  }

  Tuning::State& state_;
  const TrainOptions& options_;
  Task& task_;
  Trainer& trainer_;
  TuningReport& report_;

  std::optional<Metrics> before_;
  bool has_steps_ = false;
  std::optional<int64_t> failed_checkpoint_step_;
  std::vector<Progress> unread_;
  Clock::time_point read_at_;
  struct EpochSoFar {
    Clock::time_point start = Clock::now();
    double loss = 0;  ///< Summed over the counted samples.
    int64_t samples = 0, counted = 0;
    std::optional<Metrics> held_out;
  } epoch_;
};

/// A model that was loaded with an adapter trains that further.
void go_on_with_adapter(const Pipeline& model, const std::filesystem::path& data, TrainOptions& options) {
  LoraOptions& lora = options.trainer.lora;
  if (lora.rank != 0 || (holds_tensors(data) && options.adapter_output.empty())) return;
  for (const ParamSpec& param : model.func().params())
    if (param.name.ends_with(kUpdateA)) lora.rank = std::max(lora.rank, param.type.shape[0]);
}

Task settle(const Pipeline& model, const std::filesystem::path& data, const TrainOptions& options) {
  Tuning::check(data, options);
  if (this_rank() == 0) check_output_folders(options);
  Task task = holds_tensors(data) ? task_of_tensors(model, data, options) : task_of_examples(model, data, options);
  if (this_rank() == 0) check_output_formats(task, options);
  return task;
}

}  // namespace
}  // namespace tuning

Tuning::State::State(TrainOptions given, tuning::Task settled)
    : options(std::move(given)), task(std::move(settled)), trainer(make_trainer(task, options)) {
  if (const Examples* examples = task.training.examples()) report.objective = examples->preprocessing().objective;
  report.examples = task.training.size();
  report.held_out = task.held_out ? task.held_out->size() : 0;
  report.new_params = task.new_params;
  report.recipe = task.recipe;
}

void tuning::warn(const TrainOptions& options, const std::string& message) {
  if (options.on_warning) return options.on_warning(message);
  if (this_rank() == 0) write_without_signals(STDERR_FILENO, bytes_of("cotan: " + message + "\n"));
}

void Tuning::State::warn(const std::string& message) const { tuning::warn(options, message); }

Tuning::Tuning(const Pipeline& model, const std::filesystem::path& data, TrainOptions options) {
  tuning::go_on_with_adapter(model, data, options);
  tuning::Task task = tuning::settle(model, data, options);
  state_ = std::make_unique<State>(std::move(options), std::move(task));
  const Recipe& recipe = state_->task.recipe;
  const FitOptions only_compiling{.epochs = 0, .batch = *recipe.batch, .checkpoint = state_->options.checkpoint};
  state_->task.training.fit(state_->trainer, only_compiling, recipe.augment);
  if (this_rank() == 0) tuning::check_output_room(state_->trainer, state_->options);
}

Tuning::Tuning(Tuning&& other) noexcept = default;
Tuning& Tuning::operator=(Tuning&& other) noexcept = default;
Tuning::~Tuning() = default;

bool Tuning::run() {
  require(!state_->has_run, "a Tuning runs once; to go on, make another with the same checkpoint");
  state_->has_run = true;
  return tuning::Loop(*state_).run();
}

Pipeline Tuning::model() const { return untrained().with_params(state_->trainer.weights()); }
const Pipeline& Tuning::untrained() const { return state_->task.model; }
LoraAdapter Tuning::adapter() const { return state_->trainer.adapter(); }
const Trainer& Tuning::trainer() const { return state_->trainer; }
const TuningReport& Tuning::report() const { return state_->report; }

Tuning train(const Pipeline& model, const std::filesystem::path& data, const TrainOptions& options) {
  Tuning tuning(model, data, options);
  try {
    if (!tuning.run()) return tuning;
  } catch (const Error& error) {
    const TuningReport& report = tuning.report();
    const bool is_wanted = !options.output.empty() || !options.adapter_output.empty();
    const bool is_lost = options.checkpoint.empty() ? is_wanted : report.lacks_checkpoint;
    if (error.kind() != ErrorKind::BadFile || report.losses.empty() || !is_lost || this_rank() > 0) throw;
    fail(error.kind(), "{}. {}", error.what(), tuning.rescue());
  }
  tuning.save();
  return tuning;
}

}  // namespace cotan
