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
constexpr const char* kFitting = "fitting";
constexpr const char* kEvaluating = "evaluating";

int64_t ceil_divide(int64_t a, int64_t b) { return (a - 1) / b + 1; }

Identity identity_of_data(const Dataset& data, Identity settings) {
  for (const Dataset::Column& column : data.columns()) {
    settings["data \"" + column.name + "\""] = fingerprint(column.tensor);
  }
  return settings;
}

Ints order_of_epoch(const Run& run, int64_t rows, bool shuffle, uint64_t seed) {
  if (!shuffle) return all_axes(rows);
  return shuffled(rows, derive_seed(seed, fmt::format("epoch {} from step {}", run.epoch, run.first_step)));
}

/// Keeps a run's checkpoint in a folder of rank 0's, or does nothing if there is no folder.
class CheckpointFolder {
 public:
  CheckpointFolder(Trainer& trainer, const Job& job, const FitOptions& options)
      : trainer_(trainer), job_(job), interval_(options.checkpoint_seconds) {
    if (options.checkpoint.empty()) return;
    file_ = options.checkpoint / kCheckpointFile;
    job.agree(kFitting, {}, [&] {
      std::error_code error;
      if (job.rank() == 0) std::filesystem::create_directories(options.checkpoint, error);
      if (!error) return;
      fail(ErrorKind::BadFile, "{}: cannot make the folder: {}", options.checkpoint.string(), error.message());
    });
  }

  const std::filesystem::path& file() const { return file_; }
  bool has_checkpoint() const {
    std::error_code ignored;
    return !file_.empty() && job_.any(kFitting, job_.rank() == 0 && std::filesystem::exists(file_, ignored));
  }

  /// Rank 0's clock decides whether it is due.
  void save(bool only_if_due = false) {
    if (file_.empty()) return;
    job_.agree("saving a checkpoint", {}, [&] {
      if (only_if_due && Clock::now() - saved_ < interval_) return;
      trainer_.save_checkpoint(file_);
      saved_ = Clock::now();
    });
  }

 private:
  using Clock = std::chrono::steady_clock;
  Trainer& trainer_;
  const Job& job_;
  std::chrono::duration<double> interval_;
  std::filesystem::path file_;
  Clock::time_point saved_ = Clock::now();
};

/// What evaluation adds up, over batches and workers.
struct Totals {
  double sum = 0, count = 0;
  std::optional<double> correct;

  void add(const Totals& other) {
    sum += other.sum;
    count += other.count;
    if (other.correct) correct = correct.value_or(0) + *other.correct;
  }
};

Totals totals_in(const Tensor& report) {
  const std::vector<double> terms = report.to_vector<double>();
  return {terms[0], terms[1], terms.size() > 2 ? std::optional(terms[2]) : std::nullopt};
}

/// Over this process's rows of each batch.
Totals evaluate_own_rows(Trainer::State& state, const Dataset& dataset, const EvaluateOptions& options) {
  std::vector<Totals> totals(state.replicas.size());
  std::mutex building;
  run_at_once(totals.size(), [&](size_t replica) {
    std::vector<Tensor> reports;  // read at the end, so that a device never waits for the host
    for (int64_t row = 0; row < dataset.size() && !options.stop.stop_requested();) {
      const int64_t count = std::min(options.batch, dataset.size() - row), first = std::exchange(row, row + count);
      const Ints bounds = state.bounds_of(count);
      if (bounds[replica] == bounds[replica + 1]) continue;
      const Feeds batch = dataset.batch(first + bounds[replica], first + bounds[replica + 1]);
      std::unique_lock lock(building);
      const WorkerProgram& program = state.program_for(replica, batch, Phase::Evaluate).program;
      lock.unlock();
      reports.push_back(program.run(state.replicas[replica].store, batch));
    }
    for (const Tensor& report : reports) totals[replica].add(totals_in(report));
  });
  for (size_t replica = 1; replica < totals.size(); ++replica) totals[0].add(totals[replica]);
  return totals[0];
}

}  // namespace

bool Trainer::fit(const Feeds& data, const FitOptions& options) {
  require(options.epochs >= 0, "epochs cannot be {}", options.epochs);
  require(options.batch >= 1, "the batch size must be 1 or more, not {}", options.batch);
  State& state = *state_;
  Position& position = state.position;
  const Job& job = state.job;
  const Dataset dataset(data, state.inputs(), state.options.policy);
  const int64_t rows = dataset.size();
  Identity identity{{"batch size", std::to_string(options.batch)}, {"shuffling", options.shuffle ? "on" : "off"}};
  if (options.epochs > 0 || job.size() > 1) identity = identity_of_data(dataset, identity);
  job.agree(kFitting, identity);
  job.agree(kFitting, {{"number of epochs", std::to_string(options.epochs)},
                       {"checkpoint folder", options.checkpoint.empty() ? "none" : "one"}});
  state.prepare({std::min(options.batch, rows), [&](int64_t begin, int64_t end) { return dataset.batch(begin, end); }});
  if (options.epochs == 0) return true;

  CheckpointFolder folder(*this, job, options);
  if (folder.has_checkpoint()) state.restore(folder.file(), &identity);
  if (position.run && position.run->is_loaded) require_same(position.run->data, identity, "the checkpoint");
  if (!position.run || position.run->data != identity) position.run = Run{identity, position.steps};
  Run& run = *position.run;
  require(run.epoch + (run.row > 0) <= options.epochs && run.row < rows,
          "the run is already past epoch {}: ask for more epochs, or start afresh", options.epochs);

  const int64_t steps_in_epoch = ceil_divide(ceil_divide(rows, options.batch), state.options.accumulate);
  const int64_t done_in_epoch = run.row / options.batch / state.options.accumulate;
  Progress progress{.total_steps = position.steps + (options.epochs - run.epoch) * steps_in_epoch - done_in_epoch};
  Schedule schedule = state.options.schedule;
  if (schedule.decay_steps == 0)
    schedule.decay_steps = std::max<int64_t>(progress.total_steps - schedule.warmup_steps, 1);

  for (Ints order; run.epoch < options.epochs;) {
    if (job.any(kFitting, options.stop.stop_requested())) {
      folder.save();
      return false;
    }
    if (order.empty() || run.row == 0) order = order_of_epoch(run, rows, options.shuffle, state.options.seed);
    progress.epoch = run.epoch + 1;
    progress.lr = position.lr * schedule.factor(position.steps);
    progress.samples = 0;
    do {
      const int64_t count = std::min(options.batch, rows - run.row);
      const Rows batch{count, [&](int64_t begin, int64_t end) {
                         return dataset.batch(std::span(order).subspan(run.row + begin, end - begin));
                       }};
      progress.result.report_ = state.take_step(batch, progress.lr, run.row + count == rows);
      progress.samples += count;
      run.row += count;
    } while (position.pending > 0);
    progress.step = position.steps;

    const bool ends_epoch = run.row == rows;
    if (ends_epoch) run = {identity, run.first_step, run.epoch + 1};
    if (options.on_step) options.on_step(progress);
    if (ends_epoch && options.on_epoch) options.on_epoch(progress);
    folder.save(!ends_epoch);
  }
  position.run.reset();
  return true;
}

Metrics Trainer::evaluate(const Feeds& data, const EvaluateOptions& options) {
  require(options.batch >= 1, "the batch size must be 1 or more, not {}", options.batch);
  State& state = *state_;
  const Job& job = state.job;
  const auto turn = job.take_turn();
  const Dataset dataset(data, state.inputs(), state.options.policy);
  if (job.size() > 1)
    job.agree(kEvaluating, identity_of_data(dataset, {{"batch size", std::to_string(options.batch)}}));

  const std::vector<std::string> answers = job.meet(kEvaluating, {}, [&] {
    const Totals totals = evaluate_own_rows(state, dataset, options);
    return std::string(reinterpret_cast<const char*>(&totals), sizeof totals);
  });

  Totals all;
  for (const std::string& answer : answers) {
    Totals totals;
    answer.copy(reinterpret_cast<char*>(&totals), sizeof totals);
    all.add(totals);
  }
  if (all.count == 0) return {.loss = NAN};
  return {all.sum / all.count, all.correct ? std::optional(*all.correct / all.count) : std::nullopt};
}

}  // namespace cotan
