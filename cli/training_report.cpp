#include "training_report.h"

#include <fmt/core.h>

#include <cmath>
#include <cstdio>
#include <utility>

namespace cotan::cli {
namespace {

constexpr double kSecondsBetweenReads = 0.25;  // an accelerator runs ahead of the host for this long
constexpr size_t kParamsListed = 40;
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

/// The quantized weights that LoRA adapted, by what became of their updates.
struct QuantizedUpdates {
  Strings merged, apart;
};
QuantizedUpdates quantized_updates(const std::vector<TrainedParam>& trained, const Feeds& saved) {
  constexpr std::string_view kApart = "#lora_a";
  QuantizedUpdates updates;
  for (const auto& [name, value] : saved) {
    const bool is_adapted = std::ranges::count(trained, name + ".lora_a", &TrainedParam::name) > 0;
    if (is_adapted && !is_float(value.tensor.dtype())) updates.merged.push_back(name);
    if (name.ends_with(kApart)) updates.apart.push_back(name.substr(0, name.size() - kApart.size()));
  }
  return updates;
}

Json::Fields fields_of(const Metrics& metrics) {
  return {{"eval_loss", metrics.loss}, {"eval_accuracy", metrics.accuracy ? Json(*metrics.accuracy) : Json()}};
}

}  // namespace

TrainingReport::TrainingReport(const Trainer& trainer, const std::string& log_path, bool as_json)
    : trainer_(trainer), as_json_(as_json) {
  if (!log_path.empty()) log_.emplace(log_path);
}

void TrainingReport::tell(std::string_view line) {
  if (bar_) bar_->clear();
  as_json_ ? say(line) : print(line);
  std::fflush(stdout);
}

void TrainingReport::warn(const std::string& message) {
  if (std::exchange(last_warning_, message) == message) return;
  if (!has_steps_) return tell(message);  // that there are none to take is this run's result
  if (bar_) bar_->clear();
  say(message);
}

void TrainingReport::go_on_without(const std::string& part, const Error& error) {
  if (bar_) bar_->clear();
  say(fmt::format("{}; going on without {}", error.what(), part));
  given_up_.push_back(part);
}

void TrainingReport::with_log(const std::function<void(StepLog&)>& use) {
  try {
    if (log_) use(*log_);
  } catch (const Error& error) {
    log_.reset();
    go_on_without("--log", error);
  }
}

void TrainingReport::baseline(const Metrics& held_out) {
  tell("before training: " + describe(held_out));
  baseline_ = Json::object(fields_of(held_out));
  epoch_ = {};
}

void TrainingReport::announce() {
  const std::vector<TrainedParam> params = trainer_.trained();
  double values = 0;
  for (const TrainedParam& param : params) values += static_cast<double>(param.type.shape.element_count());
  tell(fmt::format("training {} values in {} parameters on {}:", format_count(values), params.size(),
                   describe(trainer_.workers())));
  for (size_t i = 0; i < std::min(params.size(), kParamsListed); ++i) {
    const auto& [name, type, aliases] = params[i];
    tell(fmt::format("  {}  {}{}", name, to_string(type), aliases.empty() ? "" : "  " + aliases[0]));
  }
  if (params.size() > kParamsListed)
    tell(fmt::format("  and {} more; --json lists all", params.size() - kParamsListed));
  const Strings left_out = describe(trainer_.left_out());
  if (!left_out.empty()) tell("leaving out (--unfreeze NAME trains one):");
  for (const std::string& line : left_out) tell(line);
  announced_ = names_of(params);
  epoch_ = {};
}

void TrainingReport::start(const Progress& first) {
  if (first.step > 1) tell(fmt::format("resuming after step {} of {}", first.step - 1, first.total_steps));
  if (names_of(trainer_.trained()) != announced_) {
    tell("the run keeps the parameters that an earlier cotan chose for it");
    const Totals so_far = epoch_;
    announce();
    epoch_ = so_far;
  }
  if (const std::vector<Worker> workers = trainer_.workers(); workers.size() > 1 || workers[0].uses_nccl)
    tell(describe_shares(workers));  // only now, since a checkpoint brings its own
  with_log([&](StepLog& log) { log.start_at(first.step); });
  has_steps_ = true;
  bar_.emplace("training", first.total_steps, first.step - 1);
}

void TrainingReport::step(const Progress& progress) {
  if (!has_steps_) start(progress);
  unread_.push_back(progress);
  if (trainer_.device() == Device::Cpu || now() - read_at_ > kSecondsBetweenReads) catch_up();
}

void TrainingReport::record(const Progress& progress) {
  const double loss = progress.result.loss();
  const bool skipped = progress.result.skipped();
  with_log([&](StepLog& log) { log.add(progress, loss, skipped); });
  if (skipped && ++skipped_ <= kSkipsListed) {
    bar_->clear();
    say(fmt::format("step {} skipped: {} not finite", progress.step,
                    std::isfinite(loss) ? "a gradient is" : "the loss is"));
  }
  epoch_.samples += progress.samples;
  if (!std::isfinite(loss)) return;
  epoch_.loss += loss * static_cast<double>(progress.samples);
  epoch_.counted += progress.samples;
  recent_loss_ = 0.9 * recent_loss_.value_or(loss) + 0.1 * loss;
}

void TrainingReport::catch_up() {
  if (unread_.empty()) return;
  for (const Progress& progress : unread_) record(progress);
  with_log(&StepLog::flush);
  read_at_ = now();
  bar_->update(unread_.back().step, fmt::format("loss {:.4f}, {:.0f} samples/s", recent_loss_.value_or(NAN),
                                                static_cast<double>(epoch_.samples) / (read_at_ - epoch_.start)));
  unread_.clear();
}

void TrainingReport::epoch(const Progress& progress, const std::optional<Metrics>& held_out) {
  catch_up();
  const double loss = epoch_.counted > 0 ? epoch_.loss / static_cast<double>(epoch_.counted) : NAN;
  const double speed = static_cast<double>(epoch_.samples) / (read_at_ - epoch_.start);
  tell(fmt::format("epoch {}: loss {:.4f}, {:.0f} samples/s{}", progress.epoch, loss, speed,
                   held_out ? ", " + describe(*held_out) : ""));
  Json::Fields fields = held_out ? fields_of(*held_out) : Json::Fields();
  fields.insert(fields.begin(), {{"epoch", progress.epoch}, {"loss", loss}, {"samples_per_second", speed}});
  epochs_.push_back(Json::object(fields));
  epoch_ = {};
}

void TrainingReport::finish(const std::string& output, const Feeds& saved) {
  bar_.reset();
  if (skipped_ > 0) say(fmt::format("{} steps were skipped as not finite, and changed no weight", skipped_));
  const QuantizedUpdates updates = quantized_updates(trainer_.trained(), saved);
  if (!updates.merged.empty())
    tell(fmt::format("merged the updates of {} quantized weights, and quantized those again", updates.merged.size()));
  if (!updates.apart.empty())
    tell(fmt::format("kept the updates of {} quantized weights beside them, since merging would lose what was learned",
                     updates.apart.size()));
  tell(output.empty() ? "no --output was given, so no model was saved" : "saved " + output);
  if (!as_json_) return;
  std::vector<Json> left_out, workers;
  for (const auto& [name, reason] : trainer_.left_out())
    left_out.push_back(Json::object({{"name", name}, {"reason", reason}}));
  for (const Worker& worker : trainer_.workers()) {
    workers.push_back(
        Json::object({{"rank", int64_t{worker.rank}}, {"device", to_string(worker.device)}, {"share", worker.share}}));
  }
  print(Json::object({{"device", to_string(trainer_.device())},
                      {"workers", workers},
                      {"steps", trainer_.steps()},
                      {"skipped_steps", skipped_},
                      {"trained", names_of(trainer_.trained())},
                      {"left_out", left_out},
                      {"before", baseline_},
                      {"epochs", epochs_},
                      {"requantized", updates.merged},
                      {"updates_apart", updates.apart},
                      {"output", output.empty() ? Json() : Json(output)}})
            .text());
}

}  // namespace cotan::cli
