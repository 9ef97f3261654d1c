// The Trainer's steps, and the programs that it keeps for them.
#include <cmath>

#include "ir/graph_state.h"
#include "ops/attributes.h"
#include "train/mode.h"
#include "train/selection.h"
#include "train/trainer_state.h"

namespace cotan {
namespace {

// A loop needs four programs at once: accumulating and updating, for the usual batch and for a short one. Beyond those,
// as with batches of many lengths, programs stay while they are few and small.
constexpr size_t kProgramsAlwaysKept = 4;
constexpr size_t kMostPrograms = 64;
constexpr size_t kMostProgramBytes = size_t{1} << 30;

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
  return options;
}

Survey survey_of(const Graph& model, const TrainerOptions& options) {
  check_patterns(model, options);
  Survey survey;
  for (const Graph::Param& param : model.params()) {
    if (param.value) survey.params[param.name] = param.value;
  }
  if (options.lora.rank > 0) survey.adapters = choose_adapters(model, options);
  return survey;
}

}  // namespace

Trainer::State::State(Func model, Loss loss, Optimizer optimizer, TrainerOptions options)
    : model(std::move(model)),
      loss(std::move(loss)),
      optimizer(std::move(optimizer)),
      options(checked(std::move(options))),
      session(Session(this->options.device).with_policy(this->options.policy).with_threads(this->options.threads)),
      store(session.device()),
      position{.lr = this->optimizer.lr} {
  require_rate("the learning rate", position.lr);
}

Trainer::State::Compiled Trainer::State::compile(const Feeds& batch, Phase phase) {
  BatchSignature signature(batch);
  const bool training = phase != Phase::Evaluate;
  Graph graph = build_forward(model, batch, signature, options, training);
  std::optional<Survey> first = training && !survey ? std::optional(survey_of(graph, options)) : std::nullopt;
  if (const auto& known = first ? first : survey; known && !known->adapters.empty()) {
    graph = insert_adapters(graph, known->adapters, options);
  }
  graph = with_master_weights(graph, options);

  show_batch(graph, batch, signature);
  std::vector<TrainedParam> params;
  if (training) {
    params = append_step(graph, loss, optimizer, options, phase);
  } else {
    append_evaluation(graph, loss);
  }
  auto program = std::make_shared<const Program>(graph, session);

  initialize_variables(graph, *program);
  for (const TrainedParam& param : params) trained.try_emplace(param.name, param);
  if (first) {
    first->signature = signature;
    survey = std::move(first);
    compiled_.clear();  // evaluations from before have no adapters
  }
  return {std::move(signature), phase, std::move(program)};
}

void Trainer::State::initialize_variables(const Graph& step, const Program& program) {
  for (const Graph::Update& update : step.updates()) {
    const Graph::Param& param = *find_param(step, Name(step.value(update.param)).text);
    if (variables.contains(param.name)) continue;
    require(param.value || param.name.starts_with("training/"), "the parameter \"{}\" has no value", param.name);
    const TensorType type = program.interface().find(param.name).type();  // as the policy made it
    store.set(param.name, param.value ? param.value.cast(type.dtype) : Tensor::zeros(type.shape, type.dtype));
    variables[param.name] = type;
  }
}

void Trainer::State::evict() {
  size_t bytes = 0, count = 0;
  const auto excess = std::find_if(compiled_.begin(), compiled_.end(), [&](const Compiled& entry) {
    bytes += entry.program->resident_bytes();
    ++count;
    return count > kProgramsAlwaysKept && (count > kMostPrograms || bytes > kMostProgramBytes);
  });
  compiled_.erase(excess, compiled_.end());
}

const Program& Trainer::State::program_for(const Feeds& batch, Phase phase) {
  const auto found = std::find_if(compiled_.begin(), compiled_.end(), [&](const Compiled& entry) {
    return entry.phase == phase && entry.signature.matches(batch);
  });
  if (found != compiled_.end()) {
    compiled_.splice(compiled_.begin(), compiled_, found);
  } else {
    compiled_.push_front(compile(batch, phase));
    evict();
  }
  return *compiled_.front().program;
}

const Program& Trainer::State::prepare(const Feeds& batch) {
  if (options.accumulate > 1) program_for(batch, Phase::Accumulate);
  return program_for(batch, Phase::Update);
}

Tensor Trainer::State::take_step(const Feeds& batch, double lr, bool completes, Plan* profile) {
  if (!survey) prepare(batch);
  const bool updates = completes || position.pending + 1 >= options.accumulate;
  const Program& program = program_for(batch, updates ? Phase::Update : Phase::Accumulate);
  Feeds feeds = batch;
  const uint64_t key = derive_seed(options.seed, "batch " + std::to_string(position.batches));
  feeds.push_back({kKeyInput, {static_cast<uint32_t>(key), static_cast<uint32_t>(key >> 32)}});
  if (updates) feeds.push_back({kLrInput, {lr}});
  Tensor report = program.run(store, feeds, profile)[0];
  ++position.batches;
  position.pending = updates ? 0 : position.pending + 1;
  position.steps += updates;
  return report;
}

double StepResult::loss() const { return report_.to_vector<double>().at(0); }
bool StepResult::skipped() const { return report_.to_vector<double>().at(1) != 0; }

Trainer::Trainer(Func model, Loss loss, Optimizer optimizer, TrainerOptions options)
    : state_(std::make_unique<State>(std::move(model), std::move(loss), std::move(optimizer), std::move(options))) {}
Trainer::Trainer(Trainer&& other) noexcept = default;
Trainer& Trainer::operator=(Trainer&& other) noexcept = default;
Trainer::~Trainer() = default;

StepResult Trainer::step(const Feeds& batch) {
  StepResult result;
  result.report_ = state_->take_step(batch, state_->position.lr * state_->options.schedule.factor(steps()), false);
  return result;
}

Plan Trainer::prepare(const Feeds& batch) { return state_->prepare(batch).plan(); }

Plan Trainer::profile(const Feeds& batch) {
  Plan plan;
  state_->take_step(batch, state_->position.lr * state_->options.schedule.factor(steps()), false, &plan);
  return plan;
}

Feeds Trainer::weights() const {
  const State& state = *state_;
  if (!state.survey) return {};
  Feeds weights;
  for (const auto& [name, original] : state.survey->params) {
    if (state.variables.contains(name)) weights.push_back({name, state.store.get(name).cast(original.dtype())});
  }
  for (const Adapter& adapter : state.survey->adapters) {
    if (!state.variables.contains(adapter.a_name())) continue;
    weights.push_back({adapter.weight.name, merge_adapter(adapter, state.store.get(adapter.a_name()),
                                                          state.store.get(adapter.b_name()), state.options)});
  }
  return weights;
}

Func Trainer::model() const { return state_->model.with_params(weights()); }

std::vector<TrainedParam> Trainer::trained() const {
  std::vector<TrainedParam> params;
  for (const auto& [name, param] : state_->trained) params.push_back(param);
  return params;
}

Device Trainer::device() const { return state_->session.device(); }
int64_t Trainer::steps() const { return state_->position.steps; }

void Trainer::set_lr(double lr) {
  require_rate("the learning rate", lr);
  state_->position.lr = lr;
}

}  // namespace cotan
