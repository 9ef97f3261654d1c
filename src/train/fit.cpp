// The loops over a whole set of data: training for some epochs, and evaluating.
#include <chrono>
#include <cmath>
#include <utility>

#include "ops/building.h"
#include "train/dataset.h"
#include "train/mode.h"
#include "train/trainer_state.h"

namespace cotan {
namespace {

constexpr const char* kCheckpointFile = "checkpoint.safetensors";

int64_t ceil_divide(int64_t a, int64_t b) { return (a - 1) / b + 1; }

Identity identity_of(const Dataset& data, const FitOptions& options) {
  Identity identity{{"batch size", std::to_string(options.batch)}, {"shuffling", options.shuffle ? "on" : "off"}};
  for (const Dataset::Column& column : data.columns()) {
    identity["data \"" + column.name + "\""] = fingerprint(column.tensor);
  }
  return identity;
}

Ints order_of_epoch(const Run& run, int64_t rows, bool shuffle, uint64_t seed) {
  if (!shuffle) return all_axes(rows);
  return shuffled(rows, derive_seed(seed, fmt::format("epoch {} from step {}", run.epoch, run.first_step)));
}

/// Keeps a run's checkpoint in a folder, or does nothing if there is no folder.
class CheckpointFolder {
 public:
  CheckpointFolder(Trainer& trainer, const FitOptions& options)
      : trainer_(trainer), interval_(options.checkpoint_seconds) {
    if (options.checkpoint.empty()) return;
    std::error_code error;
    std::filesystem::create_directories(options.checkpoint, error);
    if (error) fail(ErrorKind::BadFile, "{}: cannot make the folder: {}", options.checkpoint.string(), error.message());
    file_ = options.checkpoint / kCheckpointFile;
  }

  const std::filesystem::path& file() const { return file_; }
  bool has_checkpoint() const {
    std::error_code ignored;
    return !file_.empty() && std::filesystem::exists(file_, ignored);
  }
  bool is_due() const { return Clock::now() - saved_ >= interval_; }
  void save() {
    if (!file_.empty()) trainer_.save_checkpoint(file_);
    saved_ = Clock::now();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Trainer& trainer_;
  std::chrono::duration<double> interval_;
  std::filesystem::path file_;
  Clock::time_point saved_ = Clock::now();
};

}  // namespace

bool Trainer::fit(const Feeds& data, const FitOptions& options) {
  require(options.epochs >= 0, "epochs cannot be {}", options.epochs);
  require(options.batch >= 1, "the batch size must be 1 or more, not {}", options.batch);
  State& state = *state_;
  Position& position = state.position;
  const Dataset dataset(data, state.model.inputs(), state.options.policy);
  const int64_t rows = dataset.size();
  state.prepare(dataset.batch(0, std::min(options.batch, rows)));
  if (options.epochs == 0) return true;

  CheckpointFolder folder(*this, options);
  const Identity identity = identity_of(dataset, options);
  if (folder.has_checkpoint()) state.restore(folder.file(), &identity);
  if (position.run && position.run->is_loaded) require_same(position.run->data, identity, "the checkpoint");
  if (!position.run || position.run->data != identity) position.run = Run{identity, position.steps};
  Run& run = *position.run;
  require(run.epoch + (run.row > 0) <= options.epochs && run.row < rows,
          "the run is already past epoch {}: ask for more epochs, or start afresh", options.epochs);

  const int64_t steps_in_epoch = ceil_divide(ceil_divide(rows, options.batch), state.options.accumulate);
  Progress progress{.total_steps = run.first_step + options.epochs * steps_in_epoch};
  Schedule schedule = state.options.schedule;
  if (schedule.decay_steps == 0)
    schedule.decay_steps = std::max<int64_t>(progress.total_steps - schedule.warmup_steps, 1);

  for (Ints order; run.epoch < options.epochs;) {
    if (options.stop.stop_requested()) {
      folder.save();
      return false;
    }
    if (order.empty() || run.row == 0) order = order_of_epoch(run, rows, options.shuffle, state.options.seed);
    progress.epoch = run.epoch + 1;
    progress.lr = position.lr * schedule.factor(position.steps);
    progress.samples = 0;
    do {
      const int64_t count = std::min(options.batch, rows - run.row);
      const Feeds batch = dataset.batch(std::span(order).subspan(run.row, count));
      progress.result.report_ = state.take_step(batch, progress.lr, run.row + count == rows);
      progress.samples += count;
      run.row += count;
    } while (position.pending > 0);
    progress.step = position.steps;

    const bool ends_epoch = run.row == rows;
    if (ends_epoch) run = {identity, run.first_step, run.epoch + 1};
    if (options.on_step) options.on_step(progress);
    if (ends_epoch && options.on_epoch) options.on_epoch(progress);
    if (ends_epoch || folder.is_due()) folder.save();
  }
  position.run.reset();
  return true;
}

Metrics Trainer::evaluate(const Feeds& data, const EvaluateOptions& options) {
  require(options.batch >= 1, "the batch size must be 1 or more, not {}", options.batch);
  State& state = *state_;
  const Dataset dataset(data, state.model.inputs(), state.options.policy);
  std::vector<Tensor> reports;  // read at the end, so that a device never waits for the host
  for (int64_t row = 0; row < dataset.size() && !options.stop.stop_requested();) {
    const int64_t end = row + std::min(options.batch, dataset.size() - row);
    const Feeds batch = dataset.batch(std::exchange(row, end), end);
    reports.push_back(state.program_for(batch, Phase::Evaluate).run(state.store, batch)[0]);
  }
  double sum = 0, count = 0;
  std::optional<double> correct;
  for (const Tensor& report : reports) {
    const std::vector<double> terms = report.to_vector<double>();
    sum += terms[0];
    count += terms[1];
    if (terms.size() > 2) correct = correct.value_or(0) + terms[2];
  }
  if (count == 0) return {.loss = NAN};
  return {sum / count, correct ? std::optional(*correct / count) : std::nullopt};
}

}  // namespace cotan
