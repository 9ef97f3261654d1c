// The loop that trains for some epochs, on tensors or on a source's batches.
#include <cmath>
#include <utility>

#include "cotan/parallel.h"
#include "ir/fail.h"
#include "ir/stopping.h"
#include "train/batches.h"
#include "train/checkpoint_folder.h"
#include "train/mode.h"

namespace cotan {
namespace {

constexpr const char* kFitting = "fitting";
constexpr int64_t kMostFirstSkips = 100;  // loss scaling needs 16 at most

/// Settles which run this call works on: the checkpoint's, one that was stopped or loaded, or a new one.
Run& choose_run(Trainer::State& state, CheckpointFolder& folder, const Identity& data, int64_t epochs) {
  std::optional<Run>& run = state.position.run;
  const auto begin = [&](Run fresh) {
    run = std::move(fresh);
    state.position.ratings.forget();
  };
  folder.resume(data);
  if (!run && folder.holds_own() && state.finished_run && state.finished_run->data == data) {
    run = state.finished_run;
    const int64_t done = run->epoch;
    const bool asks_for_no_more = epochs + run->uncounted_epochs <= done;
    if (asks_for_no_more) begin({data, state.position.steps, done, /*row=*/0, /*is_loaded=*/false, done, done});
  }
  if (run && run->is_loaded) require_same(run->data, data, "the checkpoint");
  if (!run || run->data != data) begin({data, state.position.steps});
  return *run;
}

/// Watches the start of a run for a step that changes a weight. Reading a report waits for the device, so after the
/// first such step it reads no more.
class FirstUpdate {
 public:
  FirstUpdate(const Trainer::State& state, const Run& run, std::optional<int64_t> steps_in_epoch, bool shuffle)
      : is_seen_(state.position.steps > run.first_step && has_updated(state)),
        steps_in_epoch_(steps_in_epoch),
        shuffle_(shuffle) {}

  bool is_seen() const { return is_seen_; }

  void look_at(const Tensor& report, bool ends_epoch) {
    if (is_seen_) return;
    const std::vector<double> numbers = report.to_vector<double>();
    const bool has_labels = numbers[2] > 0, is_skipped = numbers[1] != 0;
    is_seen_ = has_labels && !is_skipped;
    ++steps_;
    has_labels_ |= has_labels;
    has_finite_loss_ |= has_labels && std::isfinite(numbers[0]);
    if (ends_epoch && !steps_in_epoch_) steps_in_epoch_ = steps_;
  }

  /// Labels may be rare, and in the file's order the good rows may all come late, so those cases get a whole epoch.
  bool is_hopeless() const {
    if (is_seen_) return false;
    const bool has_tried_all = steps_in_epoch_ && steps_ >= *steps_in_epoch_;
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
  std::optional<int64_t> steps_in_epoch_;
  bool shuffle_;
  int64_t steps_ = 0;
  bool has_labels_ = false, has_finite_loss_ = false;
};

/// One call of `fit`. All ranks take each turn of it together.
class Fitting {
 public:
  Fitting(const Trainer& trainer, Trainer::State& state, Batches& batches, const Identity& data,
          const FitOptions& options)
      : state_(state),
        batches_(batches),
        options_(options),
        folder_(trainer, state, options),
        run_(choose_run(state, folder_, data, options.epochs)),
        last_epoch_(run_.uncounted_epochs + options.epochs),
        first_update_(state, run_, steps_in_epoch(), options.shuffle) {}

  /// False if it was stopped.
  bool run() {
    check_place();
    const Schedule schedule = plan_steps();
    if (owes_rating()) catch_up_on_rating();
    while (run_.epoch < last_epoch_ && !first_update_.is_hopeless()) {
      await_batch();
      if (folder_.must_stop()) {
        folder_.save();
        return false;
      }
      progress_.epoch = run_.epoch - run_.uncounted_epochs + 1;
      progress_.lr = state_.position.lr * schedule.factor(state_.position.steps);
      const std::optional<bool> taken = take_update();
      if (!taken) return false;
      const bool ends_epoch = *taken;
      saving_on_failure([&] { tell_listeners(ends_epoch); });
      // A checkpoint that has learned nothing would only stand in the way of a run on mended data.
      if (first_update_.is_seen()) ends_epoch ? folder_.save() : folder_.save_if_due();
    }
    if (first_update_.is_seen() && owes_rating()) return false;
    finish();
    return true;
  }

 private:
  int64_t batches_done() const { return run_.row / batches_.stride(); }
  /// Those that the run has done. They name its orders and its ratings.
  int64_t own_epochs() const { return run_.epoch - run_.first_epoch; }

  std::optional<int64_t> steps_in_epoch() const {
    const std::optional<int64_t> count = batches_.count();
    return count ? std::optional((*count - 1) / state_.options.accumulate + 1) : std::nullopt;
  }

  void check_place() const {
    const int64_t begun = run_.epoch + (run_.row > 0);
    require(begun <= last_epoch_ && batches_done() < batches_.count().value_or(INT64_MAX),
            "the run is already past epoch {}: ask for {} or more in all, or start afresh", options_.epochs,
            begun - run_.uncounted_epochs);
    if (run_.epoch < last_epoch_ || owes_rating()) return folder_.try_out();
    if (state_.job.rank() > 0) return;
    warn(options_, fmt::format("the checkpoint has all {} steps done; ask for more epochs than {} to train on",
                               state_.position.steps, options_.epochs));
  }

  /// Counts the steps, where the data tells, and gives the schedule that ends with them.
  Schedule plan_steps() {
    if (const std::optional<int64_t> steps = steps_in_epoch()) {
      const int64_t done_in_epoch = batches_done() / state_.options.accumulate;
      progress_.total_steps = state_.position.steps + (last_epoch_ - run_.epoch) * *steps - done_in_epoch;
    }
    Schedule schedule = state_.options.schedule;
    if (schedule.decay_steps == 0)
      schedule.decay_steps = std::max<int64_t>(progress_.total_steps - schedule.warmup_steps, 1);
    return schedule;
  }

  /// Starts the epoch's pass if need be. A source that keeps the run waiting does not hold up a stop.
  void await_batch() {
    if (folder_.is_stop_asked()) return;
    if (!std::exchange(is_in_pass_, true)) {
      const std::string pass = fmt::format("epoch {} from step {}", own_epochs(), run_.first_step);
      batches_.start({.epoch = own_epochs() + 1,
                      .seed = derive_seed(state_.options.seed, pass),
                      .shuffle = options_.shuffle,
                      .skip = batches_done()});
    }
    batches_.await([&] { return folder_.is_stop_asked(); });
  }

  DrawnBatch draw() {
    std::optional<DrawnBatch> batch;
    saving_on_failure([&] {
      if (state_.job.size() == 1) return void(batch.emplace(batches_.draw()));
      const auto marks = state_.job.meet(kFitting, {}, [&] { return batch.emplace(batches_.draw()).mark(); });
      require_same_marks(marks, fmt::format("batch {} of epoch {}", batches_done() + 1, progress_.epoch));
    });
    return std::move(*batch);
  }

  /// A stop waits so long for a step to end. Workers whose step is cut short may be unable to go on.
  std::chrono::seconds patience() const { return std::chrono::seconds(state_.group ? 30 : 1); }

  Tensor step_on(const DrawnBatch& batch) {
    try {
      return state_.take_step(batch.rows, progress_.lr, batch.is_last, batch.unreviewed);
    } catch (const Error& error) {
      const bool may_be_half_done = error.kind() == ErrorKind::Device || error.kind() == ErrorKind::Internal;
      if (!may_be_half_done && first_update_.is_seen()) folder_.save_alone();
      throw;
    }
  }

  /// Takes the batches of one update, and tells whether they were the epoch's last. Nothing if it was stopped.
  std::optional<bool> take_update() {
    Tensor report;
    progress_.samples = 0;
    do {
      const DrawnBatch batch = draw();
      const auto step = [&] { report = step_on(batch); };
      if (!run_unless_stopped([&] { return folder_.is_stop_asked(); }, step, patience())) return std::nullopt;
      progress_.samples += batch.samples;
      run_.row += batches_.stride();
      is_in_pass_ = !batch.is_last;
    } while (state_.position.pending > 0);
    const bool ends_epoch = !is_in_pass_;
    first_update_.look_at(report, ends_epoch);
    if (ends_epoch) run_.begin_next_epoch();
    progress_.step = state_.position.steps;
    progress_.result = Trainer::State::result_of(std::move(report));
    return ends_epoch;
  }

  void tell_listeners(bool ends_epoch) {
    if (options_.on_step) options_.on_step(progress_);
    if (ends_epoch && options_.rate_epoch) rate_epoch();
    if (ends_epoch && options_.on_epoch) options_.on_epoch(progress_);
  }

  /// Rank 0's rating holds. One that a stop may have cut short does not, and is owed until the run goes on.
  void rate_epoch() {
    const std::optional<double> own = options_.rate_epoch(progress_);
    if (state_.job.any(kFitting, options_.stop.stop_requested())) return;
    const Tensor rating =
        state_.job.from_first_rank(kFitting, [&] { return Tensor::full({}, own.value_or(NAN), DType::F64); });
    state_.position.ratings.add(own_epochs(), rating.item<double>());
  }

  bool owes_rating() const {
    return options_.rate_epoch && run_.row == 0 && std::ssize(state_.position.ratings.values) < own_epochs();
  }

  void catch_up_on_rating() {
    progress_.epoch = run_.epoch - run_.uncounted_epochs;
    progress_.step = state_.position.steps;
    progress_.result = Trainer::State::result_of(Tensor({NAN, 0.F, 0.F}, {3}));
    state_.return_to_latest();
    rate_epoch();
    if (first_update_.is_seen()) folder_.save();
  }

  void finish() {
    const std::optional<Run> ended = std::exchange(state_.position.run, std::nullopt);
    if (!first_update_.is_seen()) throw JobError(ErrorKind::InvalidArgument, first_update_.explain());
    if (!options_.checkpoint.empty()) state_.finished_run = ended;
    if (options_.rate_epoch) state_.show_best();
  }

  template <class Work>
  void saving_on_failure(const Work& work) {
    try {
      work();
    } catch (...) {
      if (first_update_.is_seen()) folder_.save_alone();
      throw;
    }
  }

  Trainer::State& state_;
  Batches& batches_;
  const FitOptions& options_;
  CheckpointFolder folder_;
  Run& run_;
  const int64_t last_epoch_;
  FirstUpdate first_update_;
  Progress progress_;
  bool is_in_pass_ = false;
};

void agree_on_run(const Job& job, const Identity& data, const FitOptions& options) {
  job.agree(kFitting, data);
  job.agree(kFitting, {{"number of epochs", std::to_string(options.epochs)},
                       {"checkpoint folder", options.checkpoint.empty() ? "none" : "one"},
                       {"rating of epochs", options.rate_epoch ? "on" : "off"}});
}

const Replica::Compiled& prepare_step(Trainer::State& state, const Rows& batch, const FitOptions& options) {
  try {
    return state.prepare(batch);
  } catch (const Error&) {
    if (!is_rescued_by_checkpoint(state, options)) throw;
  }
  return state.prepare(batch);
}

}  // namespace

bool Trainer::fit(const Feeds& data, const FitOptions& options) {
  require(options.epochs >= 0, "epochs cannot be {}", options.epochs);
  require(options.batch >= 1, "the batch size must be 1 or more, not {}", options.batch);
  State& state = *state_;
  TensorBatches batches(state, data, options.batch);
  Identity identity{{"batch size", std::to_string(options.batch)}, {"shuffling", options.shuffle ? "on" : "off"}};
  if (options.epochs > 0 || state.job.size() > 1) identity = batches.identity(identity);
  agree_on_run(state.job, identity, options);
  const bool is_reordered = batches.has_several() || (options.shuffle && options.epochs > 0);
  batches.review(prepare_step(state, batches.first(), options), is_reordered);
  return options.epochs == 0 || Fitting(*this, state, batches, identity, options).run();
}

bool Trainer::fit(const BatchSource& source, const FitOptions& options) {
  require(options.epochs >= 0, "epochs cannot be {}", options.epochs);
  State& state = *state_;
  Identity identity = source.identity;
  identity.try_emplace("number of batches", source.count ? std::to_string(*source.count) : "no count");
  identity.try_emplace("shuffling", options.shuffle ? "on" : "off");
  agree_on_run(state.job, identity, options);
  const Schedule& schedule = state.options.schedule;
  require(source.count || schedule.decay == Decay::None || schedule.decay_steps > 0,
          "the schedule decays over the whole run, but the source does not tell how many batches it has; give the "
          "source a count, or the schedule its decay_steps");
  SourceBatches batches(state, source);
  if (options.epochs > 0) return Fitting(*this, state, batches, identity, options).run();

  std::optional<DrawnBatch> first;
  state.job.agree(kFitting, {}, [&] {
    batches.start({.shuffle = options.shuffle});
    first.emplace(batches.draw());
  });
  state.review_targets(state.prepare(first->rows), *first->unreviewed);
  return true;
}

}  // namespace cotan
