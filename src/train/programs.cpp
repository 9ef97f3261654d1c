// Building a Trainer's programs, one for each signature of batch, so that they fit in memory, and keeping them.
#include <random>
#include <set>

#include "ir/graph_state.h"
#include "ops/rewrite.h"
#include "runtime/func_state.h"
#include "train/selection.h"
#include "train/trainer_state.h"
#include "transforms/loops/reshaping.h"

namespace cotan {
namespace {

// A loop needs four programs at once: accumulating and updating, for the usual batch and for a short one. Beyond those,
// as with batches of many lengths, programs stay while they are few and small.
constexpr size_t kProgramsAlwaysKept = 4;
constexpr size_t kMostPrograms = 256;
constexpr size_t kMostProgramBytes = size_t{1} << 30;

/// Completes what the model's builder has told.
void add_to_survey(Survey& survey, const Graph& model, std::span<const UpdatableWeight> offered,
                   const TrainerOptions& options) {
  const std::vector<std::string> blanks = names_of(blank_updates(survey.adapters, options));
  for (const Graph::Param& param : model.params()) {
    if (survey.params.contains(param.name) || std::ranges::count(blanks, param.name) > 0) continue;
    if (param.value) survey.params[param.name] = param.value;
    survey.reasons[param.name] = reason_to_leave_out(param, model, options);
  }
  if (options.lora.rank == 0) {
    for (const UpdatableWeight& weight : offered)
      if (weight.is_quantized()) survey.reasons[weight.name] = "quantized weights, which LoRA adapts in hidden layers";
    return;
  }
  add_adapters(survey.adapters, survey.read, model, offered, options);
  for (const Adapter& adapter : survey.adapters) survey.reasons.erase(adapter.weight.name);
}

/// The victims are drawn by lot. In a cycle of too many shapes, the least recently used is the one that is needed next.
void evict(std::list<Replica::Compiled>& compiled, int64_t seed) {
  size_t bytes = 0;
  for (const Replica::Compiled& entry : compiled) bytes += entry.program.resident_bytes();
  std::mt19937_64 lot(seed);
  while (compiled.size() > kProgramsAlwaysKept && (compiled.size() > kMostPrograms || bytes > kMostProgramBytes)) {
    const auto victim =
        std::prev(compiled.end(), 1 + static_cast<int64_t>(lot() % (compiled.size() - kProgramsAlwaysKept)));
    bytes -= victim->program.resident_bytes();
    compiled.erase(victim);
  }
}

/// A fingerprint of what a step updates, and of its buckets.
std::string layout_of(const Graph& step, const WorkerProgram& program) {
  std::set<std::string> updated;
  for (const Graph::Update& update : step.updates()) updated.insert(step.nodes()[update.param.node].name);
  std::vector<std::string> layout(updated.begin(), updated.end());
  for (const TensorType& bucket : program.buckets()) layout.push_back(to_string(bucket));
  return fingerprint(pack(layout));
}

/// Read-only zeros, mostly in the same memory. A store copies a variable anyway, when a step first writes it.
class SharedZeros {
 public:
  Tensor of(const TensorType& type) {
    if (!bytes_ || bytes_->byte_count() < type.byte_count())
      bytes_ = std::make_shared<Tensor>(Tensor::zeros({static_cast<int64_t>(type.byte_count())}, DType::U8));
    return Tensor::wrap(bytes_->raw(), type, bytes_);
  }

 private:
  std::shared_ptr<const Tensor> bytes_;
};

}  // namespace

Graph Trainer::State::build_model(const Feeds& batch, BatchSignature& signature, Survey* seen, StagedCall* call,
                                  std::optional<Staging>& staging) {
  const bool is_first = seen && !survey;
  const auto prepare = [&](Mode& mode) {
    mode.is_lone_row = survey && signature.is_lone_row_beside(survey->signature);
    mode.constants = is_first ? &seen->reasons : nullptr;
  };
  std::vector<UpdatableWeight> offered;
  const auto take_notes = [&](const Graph& built) {
    if (is_first) seen->ties.assign(ties_of(built).begin(), ties_of(built).end());
    offered = updatable_weights(built);
  };
  const auto build_with = [&](const Feeds& updates) {
    staging = call ? model_staging(*call, signature) : signature.replay();
    const Func updated = Func::State::with_values(model_for_run(), updates, /*vouches=*/true);
    return build_forward(wrapped(updated, prepare, take_notes), batch, signature, options, seen != nullptr,
                         Form::Raised, staging);
  };
  const Feeds blanks = survey ? blank_updates(survey->adapters, options) : Feeds();
  Graph graph = build_with(blanks);
  if (seen) {
    if (options.lora.rank > 0) allow_adapting(graph, offered);
    if (is_first && !pinned) check_patterns(graph, options);
    add_to_survey(*seen, graph, offered, options);
    if (const Feeds more = blank_updates(seen->adapters, options); more.size() > blanks.size())
      graph = build_with(more);
  }
  if (const Survey* known = seen ? seen : survey ? &*survey : nullptr; known && !known->adapters.empty())
    graph = insert_adapters(graph, known->adapters, options);
  graph = with_master_weights(graph, options, masters_);
  if (is_first && group) seen->first_uses = find_first_uses(graph);
  return graph;
}

Graph Trainer::State::build(const Feeds& batch, BatchSignature& signature, Phase phase, const Cooperation* cooperation,
                            bool must_recompute, StagedCall* call) {
  if (!call && signature.answers.empty()) {
    Feeds keyed = batch;
    keyed.push_back(key_for(0, 1));
    StagedCall own(session(), keyed, replicas.front().store, {});
    return build(batch, signature, phase, cooperation, must_recompute, &own);
  }
  const bool training = phase != Phase::Evaluate;
  Survey seen = training ? survey.value_or(Survey()) : Survey();  // a build that throws must change nothing
  std::optional<Staging> staging;
  Graph graph = build_model(batch, signature, training ? &seen : nullptr, call, staging);
  if (!batch_place && !graph.outputs().empty())
    batch_place = batch_origin(graph.value(graph.outputs()[0].id), inputs());

  if (training) {
    const bool is_frugal = options.recompute || must_recompute;
    graph = with_checkpoints(std::move(graph), is_frugal ? Checkpoints::AllLoops : Checkpoints::LongBounds);
  }
  show_batch(graph, batch, signature);
  set_staging(graph, call ? loss_staging(*call, signature) : *staging);
  std::vector<TrainedParam> params;
  if (training) {
    TrainerOptions chosen = options;
    chosen.device = session().device();
    chosen.recompute |= must_recompute;
    params = append_step(graph, loss, optimizer, chosen, phase, cooperation, trained);
  } else {
    append_evaluation(graph, loss);
  }
  end_staging(graph);
  if (call) call->rethrow_failure();
  if (!training) return graph;

  const auto extent = [&](const Survey& each) { return trained.size() + each.params.size() + each.read.size(); };
  const size_t before = survey ? extent(*survey) : 0;
  for (const TrainedParam& param : params) trained.try_emplace(param.name, param);
  if (!survey) {
    seen.signature = signature;
  } else if (extent(seen) > before) {
    seen.later.push_back(signature);
  }
  survey = std::move(seen);
  return graph;
}

void Trainer::State::initialize_variables(const Graph& step) {
  SharedZeros zeros;
  for (const Graph::Update& update : step.updates()) {
    const Graph::Param& param = *find_param(step, Name(step.value(update.param)).text);
    if (variables.contains(param.name)) continue;
    const auto master = masters_.extract(param.name);
    const Tensor first = master ? master.mapped() : param.value;
    require(first || param.name.starts_with("training/"), "the parameter \"{}\" has no value", param.name);
    auto [shape, dtype] = step.type(param.id);
    if (options.policy == PrecisionPolicy::F64 && is_float(dtype)) dtype = DType::F64;
    set_variable(param.name, first ? first.cast(dtype) : zeros.of({shape, dtype}));
    std::map<std::string, Tensor>& others = position.ratings.others;
    if (!others.empty() && is_weight(param.name)) others[param.name] = store().get(param.name);
  }
  store_masters();
}

void Trainer::State::store_masters() {
  for (auto& [name, value] : masters_) {
    if (variables.contains(name) || value.dtype() == DType::F32) continue;
    value = value.cast(DType::F32).frozen();
    for (Replica& replica : replicas) replica.store.set(name, value);
  }
}

void Trainer::State::set_variable(const std::string& name, Tensor value) {
  value = std::move(value).frozen();
  for (Replica& replica : replicas) replica.store.set(name, value);
  variables[name] = value.type();
}

const MemoryBudget& Trainer::State::budget_of(size_t replica) {
  std::optional<MemoryBudget>& budget = replicas[replica].budget;
  if (budget) return *budget;
  const Device device = replicas[replica].session.device();
  const auto workers = std::ranges::count(replicas, device, [](const Replica& each) { return each.session.device(); });
  size_t variable_bytes = 0;
  for (const auto& [name, type] : variables) variable_bytes += type.byte_count();
  return budget.emplace(device, options.memory_limit, workers, variable_bytes);
}

Trainer::State::Candidate Trainer::State::compile(size_t replica, const Feeds& batch, BatchSignature& signature,
                                                  Phase phase, const Cooperation* cooperation, StagedCall* call) {
  const auto make = [&](bool must_recompute) {
    Graph graph = build(batch, signature, phase, cooperation, must_recompute, call);
    StageGraph rest = call && call->has_stages() ? call->remainder(graph) : StageGraph();
    WorkerProgram program(rest.graph.outputs().empty() ? graph : rest.graph, replicas[replica].session);
    return Candidate{std::move(graph), std::move(program), std::move(rest.reads)};
  };
  const auto memory_of = [&](const Candidate& step) {
    return StepMemory(step.graph, step.program.plan(), options.policy);
  };
  const MemoryBudget& budget = budget_of(replica);
  Candidate chosen = make(false);
  if (phase == Phase::Evaluate) return chosen;

  StepMemory memory = memory_of(chosen);
  bool is_recomputing = options.recompute;
  if (!is_recomputing && !budget.is_ample_for(memory)) {
    Candidate frugal = make(true);
    if (const StepMemory less = memory_of(frugal); less.working < memory.working) {
      chosen = std::move(frugal);
      memory = less;
      is_recomputing = true;
    }
  }
  budget.require_room_for(memory, batch, is_recomputing);
  recomputes |= is_recomputing;
  return chosen;
}

const Replica::Compiled& Trainer::State::program_for(size_t replica, Feeds& batch, Phase phase, int64_t whole_rows,
                                                     const Division& division, double share) {
  std::list<Replica::Compiled>& compiled = replicas[replica].compiled;
  const auto brings_to_front = [&](const std::optional<Digest>& path) {
    const auto found = std::ranges::find_if(compiled, [&](const Replica::Compiled& entry) {
      return entry.phase == phase && entry.whole_rows == whole_rows && entry.share_powers == division.share_powers &&
             entry.trained_count == trained.size() && entry.path == path && entry.signature.matches(batch);
    });
    if (found != compiled.end()) compiled.splice(compiled.begin(), compiled, found);
    return found != compiled.end();
  };
  if (brings_to_front(std::nullopt)) return compiled.front();

  BatchSignature signature(batch);
  Feeds keyed = batch;
  keyed.push_back(key_for(replica, share));
  StagedCall call(replicas[replica].session, keyed, replicas[replica].store, stage_options(replica, phase, signature));
  call.follow();
  if (!brings_to_front(call.path())) {
    std::optional<Cooperation> cooperation;
    if (group && phase != Phase::Evaluate) cooperation = {group->collective(replica), &survey->first_uses, division};
    auto [graph, program, reads] =
        compile(replica, batch, signature, phase, cooperation ? &*cooperation : nullptr, &call);
    initialize_variables(graph);
    std::string layout = layout_of(graph, program);
    compiled.push_front({std::move(signature), phase, whole_rows, division.share_powers, std::move(layout),
                         std::move(program), target_rules(graph),
                         call.has_stages() ? std::optional(call.path()) : std::nullopt, std::move(reads),
                         trained.size()});
    compiled.remove_if([&](const Replica::Compiled& entry) { return entry.trained_count != trained.size(); });
    evict(compiled, position.batches);
  }
  std::ranges::move(call.held_feeds(compiled.front().reads), std::back_inserter(batch));
  return compiled.front();
}

}  // namespace cotan
