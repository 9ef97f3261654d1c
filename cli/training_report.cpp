// The lines that `cotan train` prints, and its JSON.
#include "training_report.h"

#include <cotan/parallel.h>
#include <fmt/core.h>

#include <cmath>
#include <cstdio>
#include <utility>

#include "loss_curve.h"
#include "training_summary.h"

namespace cotan::cli {
namespace {

constexpr size_t kParamsListed = 40, kParamsListedForJobs = 4;
constexpr size_t kLeftOutListed = 3;  // for each reason
constexpr int64_t kSkipsListed = 5;

std::string describe(const Metrics& metrics) {
  const std::string loss = fmt::format("eval loss {:.4f}", metrics.loss);
  return metrics.accuracy ? fmt::format("{}, accuracy {:.2f}%", loss, 100 * *metrics.accuracy) : loss;
}

/// "cpu", "4 ranks", or "cpu and cuda".
std::string describe(const std::vector<Worker>& workers) {
  if (workers.back().rank > 0) return fmt::format("{} ranks", workers.back().rank + 1);
  Strings devices;
  for (const Worker& worker : workers) devices.push_back(to_string(worker.device));
  return join(devices, " and ");
}

std::string describe_shares(const std::vector<Worker>& workers) {
  Strings shares;
  for (const Worker& worker : workers)
    shares.push_back(fmt::format("{} {:.1f}%", to_string(worker.device), 100 * worker.share));
  if (workers.size() > 1 && std::ranges::max(workers, {}, &Worker::share).share == 1) {
    return fmt::format(
        "shares: {}; one worker takes every row, as it must where the model or the loss mixes rows. "
        "For batch norm, see --local-statistics",
        join(shares, ", "));
  }
  return fmt::format("shares: {}; gradients are summed {}", join(shares, ", "),
                     workers[0].uses_nccl ? "by NCCL" : "in the host's memory");
}

Strings names_of(const std::vector<TrainedParam>& params) {
  Strings names;
  for (const TrainedParam& param : params) names.push_back(param.name);
  return names;
}

/// A line for each reason.
Strings describe(const std::vector<LeftOut>& left_out) {
  std::map<std::string, Strings> by_reason;
  for (const auto& [name, reason] : left_out) by_reason[reason].push_back(name);
  Strings lines;
  for (auto& [reason, names] : by_reason) {
    const size_t listed = std::min(names.size(), kLeftOutListed), more = names.size() - listed;
    names.resize(listed);
    lines.push_back(
        fmt::format("  {}: {}{}", reason, join(names, ", "), more > 0 ? fmt::format(" and {} more", more) : ""));
  }
  return lines;
}

}  // namespace

TrainingReport::TrainingReport(const Tuning& tuning, const TrainingSettings& settings)
    : tuning_(tuning), settings_(settings) {
  if (this_rank() == 0 && !settings.log.empty()) log_.emplace(settings.log);
}

void TrainingReport::tell(std::string_view line) {
  if (bar_) bar_->clear();
  settings_.shared.json ? say(line) : print(line);
  std::fflush(stdout);
}

void TrainingReport::warn(const std::string& message) {
  if (std::exchange(last_warning_, message) == message) return;
  if (tuning_.report().is_finished) return verdicts_.push_back(message);
  if (!has_steps()) return tell(message);  // that there are none to take is this run's result
  bar_->clear();
  say(message);
}

void TrainingReport::with_log(const std::function<void(StepLog&)>& use) {
  try {
    if (log_) use(*log_);
  } catch (const Error& error) {
    log_.reset();
    lost_log_ = true;
    if (bar_) bar_->clear();
    say(fmt::format("{}; going on without --log", error.what()));
  }
}

void TrainingReport::announce() {
  const bool is_job = tuning_.report().objective.has_value();
  for (const std::string& line : is_job ? describe_job(tuning_) : Strings()) tell(line);
  list_params();
  if (is_job && outputs_of(settings_).empty() && settings_.checkpoint.empty())
    say("this run will save nothing: to keep its work, stop it, and give --output, --adapter-output or --checkpoint");
}

void TrainingReport::list_params() {
  const Trainer& trainer = tuning_.trainer();
  const std::vector<TrainedParam> params = trainer.trained();
  double values = 0;
  for (const TrainedParam& param : params) values += static_cast<double>(param.type.shape.element_count());
  tell(fmt::format("training {} values in {} parameters on {}:", format_count(values), params.size(),
                   describe(trainer.workers())));
  const size_t listed = std::min(params.size(), tuning_.report().objective ? kParamsListedForJobs : kParamsListed);
  for (const auto& [name, type, aliases] : std::span(params).first(listed))
    tell(fmt::format("  {}  {}{}", name, to_string(type), aliases.empty() ? "" : "  " + aliases[0]));
  if (params.size() > listed) tell(fmt::format("  and {} more; --json lists all", params.size() - listed));
  const Strings left_out = describe(trainer.left_out());
  if (!left_out.empty()) tell("leaving out (--unfreeze NAME trains one):");
  for (const std::string& line : left_out) tell(line);
  announced_ = names_of(params);
}

void TrainingReport::baseline(const Metrics& held_out) { tell("before training: " + describe(held_out)); }

void TrainingReport::start(const StepReport& first) {
  const Trainer& trainer = tuning_.trainer();
  if (first.step > 1) tell(fmt::format("resuming after step {} of {}", first.step - 1, first.total_steps));
  if (names_of(trainer.trained()) != announced_) {
    tell("the run keeps the parameters that an earlier cotan chose for it");
    list_params();
  }
  if (const std::vector<Worker> workers = trainer.workers(); workers.size() > 1 || workers[0].uses_nccl)
    tell(describe_shares(workers));  // only now, since a checkpoint brings its own
  if (trainer.recomputes() && !settings_.options.trainer.recompute)
    tell("computing activations twice, since the step would not fit in memory otherwise");
  with_log([&](StepLog& log) { log.start_at(first.step); });
  first_step_ = first.step;
  bar_.emplace("training", first.total_steps, first.step - 1);
}

void TrainingReport::step(const StepReport& step) {
  if (!has_steps()) start(step);
  with_log([&](StepLog& log) {
    log.add(step);
    log.flush();
  });
  const bool has_loss = std::isfinite(step.loss);
  if (step.skipped && tuning_.report().skipped_steps <= kSkipsListed) {
    bar_->clear();
    say(fmt::format("step {} skipped: {} not finite", step.step, has_loss ? "a gradient is" : "the loss is"));
  }
  if (has_loss) recent_loss_ = 0.9 * recent_loss_.value_or(step.loss) + 0.1 * step.loss;
  bar_->update(step.step,
               fmt::format("loss {:.4f}, {:.0f} samples/s", recent_loss_.value_or(NAN), step.samples_per_second));
}

void TrainingReport::epoch(const EpochReport& epoch) {
  tell(fmt::format("epoch {}: loss {:.4f}, {:.0f} samples/s{}", epoch.epoch, epoch.loss, epoch.samples_per_second,
                   epoch.held_out ? ", " + describe(*epoch.held_out) : ""));
}

void TrainingReport::end_steps() {
  const TuningReport& report = tuning_.report();
  bar_.reset();
  if (report.skipped_steps > 0)
    say(fmt::format("{} steps were skipped as not finite, and changed no weight", report.skipped_steps));
  for (const std::string& line : report.objective ? draw_curve(report.losses, first_step_) : Strings()) tell(line);
  if (report.recipe.keep == Keep::Best) {
    tell(fmt::format("keeping epoch {} of {}, the best{}", report.kept_epoch, *report.recipe.epochs,
                     report.after ? ": " + describe(Metrics{report.after->loss, report.after->accuracy}) : ""));
  }
  if (!report.after) return;
  const Strings table =
      report.after->classes.empty() ? describe_targets(*report.after) : describe_classes(*report.after);
  if (!table.empty()) tell(report.held_out > 0 ? "on the held-out examples:" : "on examples that it was trained on:");
  for (const std::string& line : table) tell(line);
}

void TrainingReport::finish() {
  const TuningReport& report = tuning_.report();
  if (!report.requantized.empty())
    tell(fmt::format("merged the updates of {} quantized weights, and quantized those again",
                     report.requantized.size()));
  if (!report.updates_apart.empty())
    tell(fmt::format("kept the updates of {} quantized weights beside them, since merging would lose what was learned",
                     report.updates_apart.size()));
  const Strings outputs = outputs_of(settings_);
  tell(outputs.empty() ? "no --output was given, so no model was saved" : "saved " + join(outputs, " and "));
  for (const std::string& verdict : verdicts_) say(verdict);
  if (settings_.shared.json) print(summary_of(tuning_, settings_).text());
}

}  // namespace cotan::cli
