// Func: building a graph for a call, and running it.
#include "cotan/stages.h"
#include "ir/node.h"
#include "ir/ties.h"
#include "runtime/func_state.h"
#include "runtime/program.h"
#include "runtime/program_cache.h"
#include "runtime/staged_call.h"
#include "transforms/guarded_reads.h"
#include "transforms/supplied_inputs.h"

namespace cotan {
namespace {

/// Throws if a value or an argument is for something that `declared` lacks.
template <class Given>
void check_names(const std::string& owner, const char* role, const Given& given,
                 const std::vector<std::string>& declared) {
  for (const auto& entry : given) {
    const std::string& name = entry.first;
    if (std::find(declared.begin(), declared.end(), name) != declared.end()) continue;
    fail(ErrorKind::InvalidArgument, "\"{}\" has no {} \"{}\"; {}", owner, role, name, suggest(name, declared));
  }
}

void check_param_names(const std::string& owner, const Weights& weights, const Graph& graph) {
  if (weights.values.empty()) return;
  std::vector<std::string> names = names_of(graph.params());
  names.insert(names.end(), weights.vouched.begin(), weights.vouched.end());
  for (const Tie& tie : ties_of(graph)) names.push_back(tie.name);
  check_names(owner, "parameter", weights.values, names);
}

/// A frame that shows the feeds to a builder, and notes in `decisive` those whose values it reads.
Frame frame_for(const Feeds& feeds, Feeds& decisive) {
  Frame frame;
  for (const Feed& feed : feeds) {
    require(bool(feed.value.tensor), "input \"{}\" was given a null tensor", feed.name);
    const auto read = [&feed, &decisive] {
      decisive.push_back({feed.name, feed.value.tensor.to(Device::Cpu).frozen()});
      return decisive.back().value.tensor;
    };
    const bool is_new =
        frame.arguments.emplace(feed.name, Argument{feed.value.tensor.type(), feed.value.is_flat, read}).second;
    require(is_new, "input \"{}\" is given twice", feed.name);
  }
  return frame;
}

/// Leaves a nested frame, however the builder ends.
struct NestedFrame {
  std::vector<Frame>& frames;
  ~NestedFrame() { frames.pop_back(); }
};

Frame frame_with(Graph& graph, const std::map<std::string, Value>& arguments) {
  Frame frame;
  for (const auto& [input, value] : arguments) {
    ids_of({value}, graph);
    frame.arguments[input] = {value.type(), false, [given = value] { return known_value(given); }, value};
  }
  return frame;
}

/// Runs the builder with the inputs that follow from the call's tokens, where the call lacks those.
void build_supplied(const Definition& definition, Graph& graph) {
  const auto supplied =
      supply_absent(graph, is_fed(graph, kTokenIds) ? inputs_of(definition) : std::vector<InputSpec>());
  if (supplied.empty()) return definition.build(graph);
  auto& frames = state_of(graph).frames;
  frames.push_back(frame_with(graph, supplied));
  const NestedFrame nested{frames};
  definition.build(graph);
  frames[frames.size() - 2].set_outputs(graph.outputs());
}

enum class Purpose {
  Run,   ///< An input that the call lacks is supplied if it can be.
  Keep,  ///< It is one of the graph's. Guards take the signature's place.
};

Graph build(const Definition& definition, Frame frame, Purpose purpose, Staging staging) {
  Graph graph(definition.name);
  if (purpose == Purpose::Keep) annotation<GuardedReads>(graph);
  set_staging(graph, std::move(staging));
  auto& frames = state_of(graph).frames;
  frames[0] = std::move(frame);
  try {
    purpose == Purpose::Run ? build_supplied(definition, graph) : definition.build(graph);
  } catch (const Error&) {
    // A misspelt input first shows as a dynamic axis with no size. The spelling is the better message.
    const std::vector<InputSpec>& inputs = inputs_of(definition);
    const auto is_missing = [&](const InputSpec& input) { return !input.is_optional && !is_fed(graph, input.name); };
    if (std::any_of(inputs.begin(), inputs.end(), is_missing)) {
      check_names(definition.name, "input", frames[0].arguments, names_of(inputs));
    }
    throw;
  }
  for (const auto& [name, argument] : frames[0].arguments)
    require(!find_param(graph, name), "\"{}\" is a parameter, not an input; set it with with_param", name);
  check_names(definition.name, "input", frames[0].arguments, names_of(graph.inputs()));
  require(graph.updates().empty(),
          "\"{}\" updates a parameter, but a Func is immutable; use a Trainer or a CompiledGraph", definition.name);
  require(!graph.outputs().empty(), "the builder of \"{}\" gave no outputs", definition.name);
  frames[0].arguments.clear();  // these refer to the caller's feeds
  frames[0].values = nullptr;
  end_staging(graph);
  return graph;
}

/// The same model, with the values given to its builder and none to its store.
std::shared_ptr<const Func::State> with_values_bound(const Func::State& func) {
  const auto builder = [base = func.definition, weights = func.weights](Graph& graph) {
    state_of(graph).frames[0].values = &weights->values;
    base->build(graph);
    check_param_names(base->name, *weights, graph);
  };
  return std::make_shared<Func::State>(std::make_shared<Definition>(func.definition->name, builder),
                                       std::make_shared<Weights>());
}

/// What is left of a call: its program, or that of its last stage.
struct Runnable {
  std::shared_ptr<const Program> program;
  ParameterStore& store;
  std::optional<Feeds> feeds;  ///< A stage's, in place of the call's.
};

/// Runs every stage of the call but the last, building those that are not cached.
Runnable run_early_stages(const Definition& definition, StagedCall& call, const CacheKey& key, Feeds& decisive,
                          ParameterStore& store) {
  std::optional<StagedCall::Ready> last = call.follow();
  if (!last) {
    Graph graph = build(definition, frame_for(key.feeds, decisive), Purpose::Run, call.staging(/*is_eager=*/true));
    call.rethrow_failure();
    if (!call.has_stages()) return {add_program(key, decisive, std::move(graph)), store};
    last = call.finish(graph);
  }
  return {std::move(last->program), store, std::move(last->feeds)};
}

/// A builder may declare more when it is given an update, or f32 numbers for a weight that is stored in fewer bits.
bool takes_given_values(const Func::State& func, const Program& program) {
  const auto is_known = [&interface = program.interface()](const auto& entry) {
    const Graph::Param* param = find_param(interface, entry.first);
    const bool is_f32 = !entry.second.is_flat && entry.second.tensor.dtype() == DType::F32;
    return param && !(is_f32 && size_of(interface.type(param->id).dtype) < size_of(DType::F32));
  };
  if (!func.names_checked && std::ranges::all_of(func.weights->values, is_known)) func.names_checked = true;
  return func.names_checked;
}

/// Nothing if the `Func`'s values must be shown to its builder.
std::optional<Runnable> prepare_on_store(const Func::State& func, const Session& session, const Feeds& feeds,
                                         Plan* profile) {
  const CacheKey key{func.definition.get(), session, feeds};
  ParameterStore& store = store_for(*func.weights, {.device = session.device(), .policy = session.policy()});
  const auto checked = [&](Runnable runnable) {
    return takes_given_values(func, *runnable.program) ? std::optional(std::move(runnable)) : std::nullopt;
  };
  if (auto program = find_compiled(key)) return checked({std::move(program), store});

  Feeds decisive;
  StagedCall call(session, feeds, store,
                  {.owner = key.owner, .profile = profile, .decisive = [&] { return decisive; }});
  try {
    return checked(run_early_stages(*func.definition, call, key, decisive, store));
  } catch (const Error&) {
    const bool may_blame_values = call.has_stages() && !func.names_checked && !func.weights->values.empty();
    if (!may_blame_values) throw;
    return std::nullopt;
  }
}

Runnable prepare(const Func::State& func, const Session& session, const Feeds& feeds, Plan* profile = nullptr) {
  if (!func.is_bound) {
    if (auto runnable = prepare_on_store(func, session, feeds, profile)) return std::move(*runnable);
    if (profile) *profile = {};
    const std::lock_guard lock(func.weights->mutex);
    if (!func.is_bound) func.bound = with_values_bound(func);
    func.is_bound = true;
  }
  return prepare(*func.bound, session, feeds, profile);
}

/// The graph with the `Func`'s values bound.
Graph build_bound(const Func::State& func, const Feeds& feeds, const std::map<std::string, int64_t>& axes,
                  Staging staging) {
  Feeds decisive;
  Frame frame = frame_for(feeds, decisive);
  frame.axes = axes;
  frame.values = &func.weights->values;
  Graph graph = build(*func.definition, std::move(frame), Purpose::Keep, std::move(staging));
  check_param_names(func.definition->name, *func.weights, graph);
  return graph;
}

}  // namespace

ParameterStore& store_for(const Weights& weights, const CompileOptions& options) {
  const std::lock_guard lock(weights.mutex);
  auto& store = weights.stores[{options.device.kind, options.device.index, options.policy == PrecisionPolicy::F64}];
  if (!store) {
    store = std::make_unique<ParameterStore>(options.device);
    for (const auto& [name, value] : weights.values) store->set(name, value);
  }
  return *store;
}

Definition::~Definition() { forget_programs(this); }

Func Func::define(std::string name, std::function<void(Graph&)> builder) {
  auto definition = std::make_shared<Definition>(std::move(name), std::move(builder));
  return Func(std::make_shared<State>(std::move(definition), std::make_shared<Weights>()));
}

Func Func::with_param(const std::string& name, TensorArg value) const {
  Feeds one;
  one.push_back({name, std::move(value)});
  return with_params(std::move(one));
}

Func Func::State::with_values(const Func& func, Feeds values, bool vouches) {
  const Weights& old = *func.state_->weights;
  auto weights = std::make_shared<Weights>();
  weights->values = old.values;
  weights->vouched = old.vouched;
  weights->calls = old.calls + 1;
  {
    const std::lock_guard lock(old.mutex);
    for (const auto& [key, store] : old.stores) weights->stores[key] = std::make_unique<ParameterStore>(*store);
  }
  for (auto& [name, value] : values) {
    require(bool(value.tensor), "parameter \"{}\" was given a null tensor", name);
    value.tensor = std::move(value.tensor).frozen();
    weights->values.insert_or_assign(name, GivenValue{value, weights->calls});
    if (vouches) weights->vouched.insert(name);
    for (const auto& [key, store] : weights->stores) store->set(name, value);
  }
  return Func(std::make_shared<State>(func.state_->definition, std::move(weights)));
}

Func Func::State::without_values(const Func& func, const std::vector<std::string>& names) {
  auto weights = std::make_shared<Weights>();
  weights->values = given(func);
  weights->vouched = func.state_->weights->vouched;
  weights->calls = func.state_->weights->calls;
  for (const std::string& name : names) weights->values.erase(name);
  return Func(std::make_shared<State>(func.state_->definition, std::move(weights)));
}

Func Func::with_supplied_inputs() const {
  return rebuilt(name(), [base = state_->definition](Graph& graph) { build_supplied(*base, graph); });
}

const std::string& Func::name() const { return state_->definition->name; }

Graph Func::graph(const Feeds& feeds, const std::map<std::string, int64_t>& axes) const {
  const Session host(Device::Cpu);
  ParameterStore store(Device::Cpu);
  StagedCall call(host, feeds, store, {});
  Graph graph = build_bound(*state_, feeds, axes, call.staging(/*is_eager=*/false));
  call.rethrow_failure();
  return graph;
}

std::optional<Graph> static_graph(const Func& model, const Feeds& feeds) {
  bool is_asked = false;
  const auto decline = [&](const Inquiry& /*inquiry*/) -> Answer {
    is_asked = true;
    fail(ErrorKind::Stopped, "the graph depends on its data");
  };
  try {
    Graph graph = build_bound(Func::State::of(model), feeds, {}, {decline});
    if (!is_asked) return graph;
  } catch (const std::exception&) {
    if (!is_asked) throw;
  }
  return std::nullopt;
}

Plan profile(const Func& model, const Session& session, const Feeds& feeds) {
  Plan whole, last;
  const auto [program, store, own] = prepare(Func::State::of(model), session, feeds, &whole);
  program->run(store, own ? *own : feeds, &last);
  append_steps(whole, std::move(last));
  return whole;
}

Results Func::State::run_preferring(const Func& func, Device best, const Feeds& feeds) {
  std::atomic<bool>& needs_cpu = func.state_->definition->needs_cpu;
  if (best == Device::Cpu || needs_cpu) return func.run_on(Device::Cpu, feeds);
  try {
    return func.run_on(best, feeds);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::Unsupported) throw;
  }
  Results results = func.run_on(Device::Cpu, feeds);
  needs_cpu = true;
  return results;
}

Results Func::run(const Feeds& feeds) const { return State::run_preferring(*this, Session().device(), feeds); }

Results Func::run_on(const Session& session, const Feeds& feeds) const {
  if (auto outputs = state_->definition->row_blocks.run(*this, *state_->definition, session, feeds))
    return std::move(*outputs);
  if (auto outputs = state_->growing_cache.run(*this, *state_->weights, session, feeds))
    return {std::move(*outputs), listing_of(*state_->definition).outputs};
  const auto [program, store, own] = prepare(*state_, session, feeds);
  return program->named(program->run(store, own ? *own : feeds));
}

void Func::run_on(const Session& session, const Feeds& feeds, std::span<const Tensor> outputs) const {
  const auto [program, store, own] = prepare(*state_, session, feeds);
  program->run(store, own ? *own : feeds, outputs);
}

Values Func::call(Graph& graph, const std::map<std::string, Value>& arguments) const {
  Frame frame = frame_with(graph, arguments);
  frame.values = &state_->weights->values;
  auto& frames = state_of(graph).frames;
  frames.push_back(std::move(frame));
  const NestedFrame nested{frames};
  state_->definition->build(graph);

  check_names(name(), "input", arguments, names_of(frames.back().declared));
  check_param_names(name(), *state_->weights, graph);
  frames[frames.size() - 2].returned = graph.outputs();
  Values outputs;
  for (const auto& output : graph.outputs()) outputs.push_back(graph.value(output.id));
  return outputs;
}

}  // namespace cotan
