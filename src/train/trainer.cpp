// The Trainer's steps, and what it tells of them.
#include <cmath>
#include <utility>

#include "cotan/parallel.h"
#include "ir/graph_state.h"
#include "ops/rewrite.h"
#include "runtime/func_state.h"
#include "train/finite.h"
#include "train/mode.h"
#include "train/new_head.h"
#include "train/selection.h"
#include "train/trainer_state.h"

namespace cotan {
namespace {

// Unlike devices get the same gradients, but round their updates differently, and nothing else pulls them together.
constexpr int64_t kStepsBetweenAlignments = 256;

void require_rate(std::string_view what, double value) {
  require(value >= 0 && std::isfinite(value), "{} must be a finite number, 0 or more, not {}", what, value);
}

TrainerOptions checked(TrainerOptions options) {
  require_rate("clip_norm", options.clip_norm);
  require_rate("decay_to", options.schedule.decay_to);
  require(options.accumulate >= 1, "accumulate must be 1 or more, not {}", options.accumulate);
  require(options.lora.rank >= 0, "LoRA's rank cannot be {}", options.lora.rank);
  require(options.lora.alpha.value_or(1) > 0, "LoRA's alpha must be above 0");
  require(options.schedule.warmup_steps >= 0 && options.schedule.decay_steps >= 0,
          "a schedule cannot have a negative number of steps");
  require(options.schedule.decay != Decay::Step || (options.schedule.decay_steps > 0 && options.schedule.decay_to > 0),
          "a step decay needs decay_steps and decay_to");
  require(options.devices.empty() || options.device == Device::Auto, "give either device or devices, not both");
  return options;
}

/// The model will tie again what this run has apart, and part what it has tied, unless it is given both sides.
void add_other_sides(Feeds& weights, const Survey& survey, bool is_pinned) {
  const auto find = [&](const std::string& name) { return std::ranges::find(weights, name, &Feed::name); };
  const auto has = [&](const std::string& name) { return find(name) != weights.end(); };
  for (const Tie& tie : survey.ties) {
    if (has(tie.name) && !has(tie.original)) weights.push_back({tie.original, survey.original(tie.original)});
  }
  for (const Tie& tie : survey.ties) {
    if (!has(tie.original) || has(tie.name) || !(tie.is_apart || tie.is_mark || is_pinned)) continue;
    const Tensor value = tie.is_apart ? survey.original(tie.name) : find(tie.original)->value.tensor;
    weights.push_back({tie.name, value});
  }
}

}  // namespace

Trainer::State::State(Func model, Loss loss, Optimizer optimizer, TrainerOptions given)
    : model(std::move(model)),
      loss(std::move(loss)),
      optimizer(std::move(optimizer)),
      options(checked(std::move(given))),
      job(options.across_ranks),
      shares(options.shares),
      position{.lr = this->optimizer.lr} {
  require_rate("the learning rate", position.lr);
  const Session alone = Session(options.device).with_policy(options.policy).with_threads(options.threads);
  if (job.size() == 1 && options.devices.empty() && shares.empty()) {
    replicas.emplace_back(alone);
    return;
  }
  group.emplace(job, options.devices.empty() ? std::vector{options.device} : options.devices, alone, options.threads);
  for (const Session& session : group->sessions()) replicas.emplace_back(session);
  job.agree("making a Trainer", settings(), [&] {
    if (!shares.empty()) check_shares(shares, group->workers().size());
  });
}

Feed Trainer::State::key_for(size_t replica, double share) const {
  const size_t worker = share < 1 ? group->first_worker() + replica : 0;
  uint64_t key = derive_seed(options.seed, "batch " + std::to_string(position.batches));
  if (worker > 0) key = derive_seed(key, "worker " + std::to_string(worker));
  return {kKeyInput, {static_cast<uint32_t>(key), static_cast<uint32_t>(key >> 32)}};
}

const std::vector<InputSpec>& Trainer::State::inputs() {
  if (!inputs_) inputs_ = model.inputs();
  return *inputs_;
}

Func Trainer::State::model_for_run() const {
  return wrapped(
      model, [this](Mode& mode) { mode.pinned = pinned ? &*pinned : nullptr; },
      [this](Graph& graph) {
        end_head_for(graph, loss.kind);
        if (!pinned) return;
        // The checkpoint lists what changes, and not whether a layer or the optimizer changes it.
        for (Graph::Param& param : state_of(graph).params)
          param.trainable &= !state_of(graph).updated.contains(param.id);
      });
}

void Trainer::State::start_over(std::optional<PinnedParams> params) {
  pinned = std::move(params);
  survey.reset();
  variables.clear();
  trained.clear();
  masters_.clear();
  const Tensor shifts = store().get(kShiftParam);  // the data has settled that, and not the training
  std::deque<Replica> fresh;
  for (const Replica& replica : replicas) {
    fresh.emplace_back(replica.session);
    if (shifts) fresh.back().store.set(kShiftParam, shifts);
  }
  replicas = std::move(fresh);
}

const Replica::Compiled& Trainer::State::prepare(const Rows& batch) {
  const auto turn = job.take_turn();
  if (options.accumulate > 1) assign(batch, Phase::Accumulate);
  return *assign(batch, Phase::Update)[0].compiled;
}

void Trainer::State::review_targets(const Replica::Compiled& compiled, const Unreviewed& data) {
  std::optional<bool> shifts;
  try {
    shifts = targets_.review(compiled.targets, data.batch, data.extent);
  } catch (const Error& error) {  // all ranks have the same data
    throw JobError(error.kind(), (data.number > 0 ? fmt::format("batch {}, ", data.number) : "") + error.what());
  }
  if (!shifts) return;
  for (Replica& replica : replicas) replica.store.set(kShiftParam, Tensor::full({}, *shifts, DType::I32));
}

Tensor Trainer::State::take_step(const Rows& batch, double lr, bool completes,
                                 const std::optional<Unreviewed>& unreviewed, Plan* profile) {
  const auto turn = job.take_turn();
  if (!has_step()) prepare(batch);
  const bool updates = completes || position.pending + 1 >= options.accumulate;
  const size_t trained_before = trained.size();
  std::vector<Assignment> work = assign(batch, updates ? Phase::Update : Phase::Accumulate, lr);
  if (!updates && trained.size() > trained_before) {
    prepare(batch);  // which gives the new ones their values, for an update whose own batch does not declare them
    work = assign(batch, Phase::Accumulate, lr);
  }
  if (unreviewed) review_targets(*work[0].compiled, *unreviewed);
  set_best_aside();
  Tensor report;
  const auto step = [&](size_t replica) {
    auto& [feeds, share, compiled] = work[replica];
    feeds.push_back(key_for(replica, share));
    if (updates) feeds.push_back({kLrInput, {lr}});
    if (group) feeds.push_back({kShareInput, {share}});
    Tensor own = compiled->program.run(replicas[replica].store, feeds, replica == 0 ? profile : nullptr);
    if (replica == 0) {
      report = std::move(own);
    } else if (const Tensor earlier = std::exchange(replicas[replica].unread_report, own)) {
      earlier.to(Device::Cpu);
    }
  };
  group ? group->run(step) : step(0);
  ++position.batches;
  position.pending = updates ? 0 : position.pending + 1;
  position.steps += updates;
  if (updates && group && !group->is_uniform() && position.steps % kStepsBetweenAlignments == 0) align_workers();
  return report;
}

StepResult Trainer::State::result_of(Tensor report) {
  StepResult result;
  result.report_ = std::move(report);
  return result;
}

double StepResult::loss() const { return report_.to_vector<double>().at(0); }
bool StepResult::skipped() const { return report_.to_vector<double>().at(1) != 0; }

Trainer::Trainer(Func model, Loss loss, Optimizer optimizer, TrainerOptions options)
    : state_(std::make_unique<State>(std::move(model), std::move(loss), std::move(optimizer), std::move(options))) {}
Trainer::Trainer(Trainer&& other) noexcept = default;
Trainer& Trainer::operator=(Trainer&& other) noexcept = default;
Trainer::~Trainer() = default;

StepResult Trainer::step(const Feeds& batch) {
  const double lr = state_->position.lr * state_->options.schedule.factor(steps());
  return State::result_of(state_->take_step(state_->divide(batch), lr, false, Unreviewed{batch}));
}

Plan Trainer::prepare(const Feeds& batch) { return state_->prepare(state_->divide(batch)).program.plan(); }

Plan Trainer::profile(const Feeds& batch) {
  const double lr = state_->position.lr * state_->options.schedule.factor(steps());
  Plan plan;
  state_->take_step(state_->divide(batch), lr, false, Unreviewed{batch}, &plan);
  return plan;
}

Graph Trainer::step_graph(const Feeds& batch) {
  BatchSignature signature(batch);
  Graph graph = state_->build(batch, signature, Phase::Update);
  state_->initialize_variables(graph);
  for (const Graph::Param& param : graph.params()) {
    const bool is_the_stores = !param.value || param.name == kShiftParam || state_->variables.contains(param.name);
    if (const Tensor present = is_the_stores ? state_->store().get(param.name) : Tensor())
      graph.bind(param.name, present.cast(graph.type(param.id).dtype));
  }
  return remove_dead_nodes(graph);
}

Feeds Trainer::weights() const {
  const State& state = *state_;
  if (!state.survey) return {};
  Feeds weights;
  for (const auto& [name, original] : state.survey->params) {
    if (state.variables.contains(name)) weights.push_back({name, state.store().get(name).cast(original.dtype())});
  }
  std::map<std::string, Tensor> params = state.survey->params;
  for (const auto& [name, value] : weights) params[name] = value.tensor;
  for (const Adapter& adapter : state.survey->adapters) {
    if (!state.variables.contains(adapter.a_name())) continue;
    const Tensor a = state.store().get(adapter.a_name()), b = state.store().get(adapter.b_name());
    for (Feed& merged : merge_adapter(adapter, a, b, params, state.options)) {
      std::erase_if(weights,
                    [&](const Feed& weight) { return weight.name == merged.name; });  // scales that are trained
      weights.push_back(std::move(merged));
    }
  }
  for (const auto& [name, value] : weights) require_still_finite(name, value.tensor, state.survey->original(name));
  add_other_sides(weights, *state.survey, state.pinned.has_value());
  return weights;
}

Func Trainer::model() const { return Func::State::with_values(state_->model, weights(), /*vouches=*/true); }

std::vector<TrainedParam> Trainer::trained() const {
  std::vector<TrainedParam> params;
  for (const auto& [name, param] : state_->trained) params.push_back(param);
  return params;
}

std::vector<LeftOut> Trainer::left_out() const {
  if (!state_->survey) return {};
  std::vector<LeftOut> rest;
  for (const auto& [name, reason] : state_->survey->reasons) {
    if (!state_->trained.contains(name)) rest.push_back({name, reason});
  }
  return rest;
}

Device Trainer::device() const { return state_->session().device(); }
std::vector<Worker> Trainer::workers() const { return state_->workers(); }
int64_t Trainer::steps() const { return state_->position.steps; }
bool Trainer::recomputes() const { return state_->recomputes; }

void Trainer::set_lr(double lr) {
  require_rate("the learning rate", lr);
  state_->position.lr = lr;
}

}  // namespace cotan
