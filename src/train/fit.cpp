// The loops over a whole set of data: training for some epochs, and evaluating.
#include <cmath>
#include <utility>

#include "cotan/parallel.h"
#include "ops/building.h"
#include "train/checkpoint_folder.h"
#include "train/dataset.h"
#include "train/mode.h"

namespace cotan {
namespace {

constexpr const char* kFitting = "fitting";
constexpr const char* kEvaluating = "evaluating";
constexpr int64_t kMostFirstSkips = 100;  // loss scaling needs 16 at most

int64_t ceil_divide(int64_t a, int64_t b) { return (a - 1) / b + 1; }

Identity identity_of_data(const Dataset& data, Identity settings) {
  for (const Dataset::Column& column : data.columns()) {
    settings["data \"" + column.name + "\""] = fingerprint(column.tensor);
  }
  return settings;
}

Ints order_of_epoch(const Run& run, int64_t rows, bool shuffle, uint64_t seed) {
  if (!shuffle) return all_axes(rows);
  return shuffled(rows,
                  derive_seed(seed, fmt::format("epoch {} from step {}", run.epoch - run.first_epoch, run.first_step)));
}

/// Settles which run this call works on: the checkpoint's, one that was stopped or loaded, or a new one.
Run& choose_run(Trainer::State& state, CheckpointFolder& folder, const Identity& data, int64_t epochs) {
  std::optional<Run>& run = state.position.run;
  folder.resume(data);
  if (!run && folder.holds_own() && state.finished_run && state.finished_run->data == data) {
    run = state.finished_run;
    const int64_t done = run->epoch;
    const bool asks_for_no_more = epochs + run->uncounted_epochs <= done;
    if (asks_for_no_more) run = {data, state.position.steps, done, /*row=*/0, /*is_loaded=*/false, done, done};
  }
  if (run && run->is_loaded) require_same(run->data, data, "the checkpoint");
  if (!run || run->data != data) run = Run{data, state.position.steps};
  return *run;
}

/// Watches the start of a run for a step that changes a weight. Reading a report waits for the device, so after the
/// first such step it reads no more.
class FirstUpdate {
 public:
  FirstUpdate(const Trainer::State& state, const Run& run, int64_t steps_in_epoch, bool shuffle)
      : is_seen_(state.position.steps > run.first_step && has_updated(state)),
        steps_in_epoch_(steps_in_epoch),
        shuffle_(shuffle) {}

  bool is_seen() const { return is_seen_; }

  void look_at(const Tensor& report) {
    if (is_seen_) return;
    const std::vector<double> numbers = report.to_vector<double>();
    const bool has_labels = numbers[2] > 0, is_skipped = numbers[1] != 0;
    is_seen_ = has_labels && !is_skipped;
    ++steps_;
    has_labels_ |= has_labels;
    has_finite_loss_ |= has_labels && std::isfinite(numbers[0]);
  }

  /// Labels may be rare, and in the file's order the good rows may all come late, so those cases get a whole epoch.
  bool is_hopeless() const {
    if (is_seen_) return false;
    const bool has_tried_all = steps_ >= steps_in_epoch_;
    return has_labels_ ? steps_ >= kMostFirstSkips && (shuffle_ || has_tried_all) : has_tried_all;
  }

  std::string explain() const {
    if (steps_ == 0) return "every step of the checkpoint's run was skipped, so nothing was learned; start afresh";
    if (!has_labels_) return "no label counts: every one is ignored or masked, so there is nothing to learn from";
    return fmt::format("every step was skipped, {} in all, so nothing was learned: {}", steps_,
                       has_finite_loss_ ? "the gradients are not finite; under f16, the first few steps may overflow"
                                        : "the loss is not finite; look for NaN or infinity in the data");
  }

 private:
  static bool has_updated(const Trainer::State& state) { return state.store().get("training/updates").item<int>() > 0; }

  bool is_seen_;
  int64_t steps_in_epoch_;
  bool shuffle_;
  int64_t steps_ = 0;
  bool has_labels_ = false, has_finite_loss_ = false;
};

/// Takes the batches of one update from the run's place in `order`, and gives the report.
Tensor take_update(Trainer::State& state, const Dataset& dataset, const Ints& order, int64_t batch_size,
                   Progress& progress) {
  Run& run = *state.position.run;
  Tensor report;
  progress.samples = 0;
  do {
    const int64_t count = std::min(batch_size, dataset.size() - run.row);
    const Rows batch{count, [&](int64_t begin, int64_t end) {
                       return dataset.batch(std::span(order).subspan(run.row + begin, end - begin));
                     }};
    report = state.take_step(batch, progress.lr, run.row + count == dataset.size());
    progress.samples += count;
    run.row += count;
  } while (state.position.pending > 0);
  progress.step = state.position.steps;
  return report;
}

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

/// One worker's evaluation of its share of a batch.
struct Report {
  Tensor terms;
  double share;
  std::array<int, 3> share_powers;

  Totals totals() const {
    std::vector<double> parts = terms.to_vector<double>();
    for (size_t term = 0; term < parts.size(); ++term) parts[term] *= std::pow(share, share_powers[term]);
    return {parts[0], parts[1], parts.size() > 2 ? std::optional(parts[2]) : std::nullopt};
  }
};

/// The rows of the data from `first` on, in its own order.
Rows batch_at(const Dataset& dataset, int64_t first, int64_t size) {
  return {std::min(size, dataset.size() - first),
          [&dataset, first](int64_t begin, int64_t end) { return dataset.batch(first + begin, first + end); }};
}

const Replica::Compiled& prepare_step(Trainer::State& state, const Rows& batch, const FitOptions& options) {
  try {
    return state.prepare(batch);
  } catch (const Error&) {
    if (!is_rescued_by_checkpoint(state, options)) throw;
  }
  return state.prepare(batch);
}

/// Checks the targets, and that data which is cut or shuffled along its first axis has its samples there.
void review(Trainer::State& state, const Replica::Compiled& compiled, const Dataset& dataset, bool is_reordered) {
  if (const std::optional<InputAxis>& place = state.batch_place; place && place->axis > 0 && is_reordered) {
    const Dims& dims = std::ranges::find(state.inputs(), place->input, &InputSpec::name)->shape;
    const std::string message = fmt::format(
        "the data is taken to have a row for each sample, but the model's input \"{}\" {} has its samples on axis {}. "
        "Export it batch first, call it behind a transpose, or give Trainer::step whole batches",
        place->input, dims, place->axis);
    throw JobError(ErrorKind::InvalidArgument, message);
  }
  Feeds columns;
  for (const Dataset::Column& column : dataset.columns()) columns.push_back({column.name, column.tensor});
  state.review_targets(compiled, columns, TargetReview::Everything);
}

/// Over this process's rows of each batch.
Totals evaluate_own_rows(Trainer::State& state, const Dataset& dataset, const EvaluateOptions& options) {
  const Rows first = batch_at(dataset, 0, options.batch);
  const Feeds sample = state.portions_of(first, Phase::Evaluate).take(first, 0);
  review(state, state.program_for(0, sample, Phase::Evaluate), dataset, options.batch < dataset.size());

  std::vector<Totals> totals(state.replicas.size());
  std::mutex building;
  run_at_once(totals.size(), [&](size_t replica) {
    std::vector<Report> reports;  // read at the end, so that a device never waits for the host
    for (int64_t row = 0; row < dataset.size() && !options.stop.stop_requested();) {
      const Rows batch = batch_at(dataset, row, options.batch);
      row += batch.count;
      std::unique_lock lock(building);
      const Portions portions = state.portions_of(batch, Phase::Evaluate);
      lock.unlock();
      if (portions.count(replica) == 0) continue;
      const Feeds feeds = portions.take(batch, replica);  // the workers copy their rows side by side
      lock.lock();
      const WorkerProgram& program = state.program_for(replica, feeds, Phase::Evaluate).program;
      lock.unlock();
      const double share = static_cast<double>(portions.count(replica)) / static_cast<double>(batch.count);
      reports.push_back({program.run(state.replicas[replica].store, feeds), share, portions.division.share_powers});
    }
    for (const Report& report : reports) totals[replica].add(report.totals());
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
  const bool is_reordered = options.batch < rows || (options.shuffle && options.epochs > 0);
  review(state, prepare_step(state, batch_at(dataset, 0, options.batch), options), dataset, is_reordered);
  if (options.epochs == 0) return true;

  CheckpointFolder folder(*this, state, options);
  Run& run = choose_run(state, folder, identity, options.epochs);
  const int64_t last_epoch = run.uncounted_epochs + options.epochs;
  require(run.epoch + (run.row > 0) <= last_epoch && run.row < rows,
          "the run is already past epoch {}: ask for {} or more in all, or start afresh", options.epochs,
          run.epoch + (run.row > 0) - run.uncounted_epochs);
  if (run.epoch < last_epoch) {
    folder.try_out();
  } else if (job.rank() == 0) {
    warn(options, fmt::format("the checkpoint has all {} steps done; ask for more epochs than {} to train on",
                              position.steps, options.epochs));
  }

  const int64_t steps_in_epoch = ceil_divide(ceil_divide(rows, options.batch), state.options.accumulate);
  const int64_t done_in_epoch = run.row / options.batch / state.options.accumulate;
  Progress progress{.total_steps = position.steps + (last_epoch - run.epoch) * steps_in_epoch - done_in_epoch};
  Schedule schedule = state.options.schedule;
  if (schedule.decay_steps == 0)
    schedule.decay_steps = std::max<int64_t>(progress.total_steps - schedule.warmup_steps, 1);

  FirstUpdate first_update(state, run, steps_in_epoch, options.shuffle);
  for (Ints order; run.epoch < last_epoch && !first_update.is_hopeless();) {
    if (folder.must_stop()) {
      folder.save();
      return false;
    }
    if (order.empty() || run.row == 0) order = order_of_epoch(run, rows, options.shuffle, state.options.seed);
    progress.epoch = run.epoch - run.uncounted_epochs + 1;
    progress.lr = position.lr * schedule.factor(position.steps);
    try {
      progress.result.report_ = take_update(state, dataset, order, options.batch, progress);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::BadFile && first_update.is_seen()) folder.save_alone();  // the step never began
      throw;
    }
    first_update.look_at(progress.result.report_);
    const bool ends_epoch = run.row == rows;
    if (ends_epoch) run.begin_next_epoch();
    try {
      if (options.on_step) options.on_step(progress);
      if (ends_epoch && options.on_epoch) options.on_epoch(progress);
    } catch (...) {
      if (first_update.is_seen()) folder.save_alone();
      throw;
    }
    // A checkpoint that has learned nothing would only stand in the way of a run on mended data.
    if (first_update.is_seen()) ends_epoch ? folder.save() : folder.save_if_due();
  }
  const std::optional<Run> ended = std::exchange(position.run, std::nullopt);
  if (!first_update.is_seen()) throw JobError(ErrorKind::InvalidArgument, first_update.explain());
  if (!options.checkpoint.empty()) state.finished_run = ended;
  return true;
}

Metrics Trainer::evaluate(const Feeds& data, const EvaluateOptions& options) {
  require(options.batch >= 1, "the batch size must be 1 or more, not {}", options.batch);
  State& state = *state_;
  const Job& job = state.job;
  const auto turn = job.take_turn();
  std::optional<Dataset> dataset;
  job.agree(kEvaluating, {}, [&] { dataset.emplace(data, state.inputs(), state.options.policy); });
  if (job.size() > 1)
    job.agree(kEvaluating, identity_of_data(*dataset, {{"batch size", std::to_string(options.batch)}}));

  const std::vector<std::string> answers = job.meet(kEvaluating, {}, [&] {
    const Totals totals = evaluate_own_rows(state, *dataset, options);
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
