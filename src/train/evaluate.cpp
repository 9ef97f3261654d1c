// The loop that evaluates a model on a whole set of data.
#include <cmath>

#include "ir/fail.h"
#include "ir/stopping.h"
#include "train/batches.h"

namespace cotan {
namespace {

constexpr const char* kEvaluating = "evaluating";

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

/// The program of this process's first worker, which shows what the loss expects of the targets.
const Replica::Compiled& program_for(Trainer::State& state, const Rows& batch) {
  Feeds feeds = state.portions_of(batch, Phase::Evaluate).take(batch, 0);
  return state.program_for(0, feeds, Phase::Evaluate);
}

/// Evaluates this process's rows of each batch. The ranks do not meet meanwhile.
class Evaluation {
 public:
  explicit Evaluation(Trainer::State& state) : state_(state), reports_(state.replicas.size()) {}

  void add(const DrawnBatch& batch) {
    if (state_.job.size() > 1) mark_ = fingerprint(mark_ + batch.mark());
    if (batch.unreviewed) state_.review_targets(program_for(state_, batch.rows), *batch.unreviewed);
    const Portions portions = state_.portions_of(batch.rows, Phase::Evaluate);
    std::mutex building;
    run_at_once(reports_.size(), [&](size_t replica) {
      if (portions.count(replica) == 0) return;
      Feeds feeds = portions.take(batch.rows, replica);  // the workers copy their rows side by side
      std::unique_lock lock(building);
      const WorkerProgram& program = state_.program_for(replica, feeds, Phase::Evaluate).program;
      lock.unlock();
      const double share = static_cast<double>(portions.count(replica)) / static_cast<double>(batch.rows.count);
      reports_[replica].push_back(
          {program.run(state_.replicas[replica].store, feeds), share, portions.division.share_powers});
    });
  }

  Totals totals() const {
    Totals all;
    for (const std::vector<Report>& reports : reports_) {
      Totals own;
      for (const Report& report : reports) own.add(report.totals());
      all.add(own);
    }
    return all;
  }

  /// Of all the batches so far.
  const std::string& mark() const { return mark_; }

 private:
  Trainer::State& state_;
  std::vector<std::vector<Report>> reports_;  ///< Read at the end, so that a device never waits for the host.
  std::string mark_;
};

Metrics evaluate_all(Trainer::State& state, Batches& batches, const std::stop_token& stop) {
  const Job& job = state.job;
  Evaluation evaluation(state);
  const std::vector<std::string> answers = job.meet(kEvaluating, {}, [&] {
    if (!stop.stop_requested()) batches.start({.shuffle = false});
    for (bool has_more = true; has_more && !stop.stop_requested();) {
      const DrawnBatch batch = batches.draw();
      run_unless_stopped([&] { return stop.stop_requested(); }, [&] { evaluation.add(batch); });
      has_more = !batch.is_last;
    }
    const Totals totals = evaluation.totals();
    return std::string(reinterpret_cast<const char*>(&totals), sizeof totals);
  });
  if (!job.any(kEvaluating, stop.stop_requested()))
    require_same_marks(job.meet(kEvaluating, {}, [&] { return evaluation.mark(); }), "the batches to evaluate");

  Totals all;
  for (const std::string& answer : answers) {
    Totals totals;
    answer.copy(reinterpret_cast<char*>(&totals), sizeof totals);
    all.add(totals);
  }
  if (all.count == 0) return {.loss = NAN};
  return {all.sum / all.count, all.correct ? std::optional(*all.correct / all.count) : std::nullopt};
}

}  // namespace

Metrics Trainer::evaluate(const Feeds& data, const EvaluateOptions& options) {
  require(options.batch >= 1, "the batch size must be 1 or more, not {}", options.batch);
  State& state = *state_;
  const Job& job = state.job;
  const auto turn = job.take_turn();
  std::optional<TensorBatches> batches;
  job.agree(kEvaluating, {}, [&] { batches.emplace(state, data, options.batch); });
  const Identity identity =
      job.size() > 1 ? batches->identity({{"batch size", std::to_string(options.batch)}}) : Identity();
  job.agree(kEvaluating, identity);
  job.agree(kEvaluating, {}, [&] { batches->review(program_for(state, batches->first()), batches->has_several()); });
  return evaluate_all(state, *batches, options.stop);
}

Metrics Trainer::evaluate(const BatchSource& source, const EvaluateOptions& options) {
  State& state = *state_;
  const auto turn = state.job.take_turn();
  std::optional<SourceBatches> batches;
  state.job.agree(kEvaluating, source.identity, [&] { batches.emplace(state, source); });
  return evaluate_all(state, *batches, options.stop);
}

}  // namespace cotan
