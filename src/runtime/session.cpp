// Session and CompiledGraph: a program together with its own parameters.
#include "cotan/cotan.h"
#include "ir/elements.h"
#include "ir/graph_state.h"
#include "ir/node.h"
#include "ops/guard.h"
#include "platform/topology.h"
#include "runtime/guard_checks.h"
#include "runtime/program.h"
#include "runtime/read_checks.h"
#include "runtime/registry.h"
#include "transforms/index_checks.h"

namespace cotan {

const Tensor& Results::operator[](std::string_view name) const {
  const std::span<const std::string> all = names();
  const size_t index = std::ranges::find(all, name) - all.begin();
  if (index < std::min(all.size(), size())) return at(index);
  fail(ErrorKind::InvalidArgument, "there is no output \"{}\"; {}", name, suggest(name, {all.begin(), all.end()}));
}

struct CompiledGraph::State {
  std::optional<ReadChecks> reads;
  std::optional<GuardChecks> guards;  ///< With these, the program has an output more than the graph.
  std::shared_ptr<const Program> program;
  Results::SharedNames output_names;
  std::vector<TensorType> output_types;
  ParameterStore store;

  State(const Graph& graph, const Session& session)
      : output_names(std::make_shared<std::vector<std::string>>(names_of(graph.outputs()))), store(session.device()) {
    std::optional<Graph> checked;
    if (has_guards(graph)) reads.emplace(checked.emplace(graph));
    if (checked && has_guards(*checked)) guards.emplace(*checked);
    program = compile(checked ? *checked : graph, session);
    output_types = program->output_types();
    output_types.resize(output_names->size());
  }

  std::vector<Tensor> run(const Feeds& feeds, Plan* profile = nullptr) {
    if (reads) reads->require_all(feeds);
    std::vector<Tensor> outputs = program->run(store, feeds, profile);
    if (guards) guards->require_all(outputs.back());
    outputs.resize(output_types.size());
    return outputs;
  }

  static std::shared_ptr<const Program> compile(const Graph& graph, const Session& session) {
    const DeviceKind kind = session.device().kind;
    const bool reports_late = kind == DeviceKind::Cuda || kind == DeviceKind::Gpu || kind == DeviceKind::Metal;
    if (!reports_late || graph.updates().empty()) return std::make_shared<Program>(graph, session);
    return std::make_shared<Program>(with_guarded_updates(graph), session);
  }

  const Graph::Param& declared(const Name& name) const {
    const Graph& interface = program->interface();
    const Graph::Param* param = find_param(interface, name.text);
    if (param) return *param;
    require(!find_input(interface, name.text), "\"{}\" is an input, not a parameter; feed it to the run", name.text);
    fail(ErrorKind::InvalidArgument, "\"{}\" has no parameter \"{}\"; {}", interface.name(), name.text,
         suggest(name.text, names_of(interface.params())));
  }
};

void CompiledGraph::set_param(const Name& name, TensorArg value) {
  const Program& program = *state_->program;
  const TensorType& type = program.interface().type(state_->declared(name).id);
  value = conform(value, type, "parameter", name.text, program.options().policy == PrecisionPolicy::F64);
  state_->store.set(name.text, std::move(value));
}

Tensor CompiledGraph::param(const Name& name) const {
  const Tensor& initial = state_->declared(name).value;
  Tensor current = state_->store.get(name.text);
  require(current || initial, "parameter \"{}\" has no value", name.text);
  return current ? current : initial;
}

Results CompiledGraph::run(const Feeds& feeds) const { return {state_->run(feeds), state_->output_names}; }

void CompiledGraph::run(const Feeds& feeds, std::span<const Tensor> outputs) const {
  const Program& program = *state_->program;
  if (state_->reads) state_->reads->require_all(feeds);
  if (!state_->guards) return program.run(state_->store, feeds, outputs);
  require(outputs.size() == output_types().size(), "\"{}\" has {} outputs, but was given {} tensors for them",
          program.interface().name(), output_types().size(), outputs.size());
  std::vector<Tensor> all(outputs.begin(), outputs.end());
  all.push_back(Tensor::empty(program.output_types().back().shape, program.output_types().back().dtype));
  program.run(state_->store, feeds, all);
  state_->guards->require_all(all.back());
}

Device CompiledGraph::device() const { return state_->program->options().device; }
const std::vector<std::string>& CompiledGraph::output_names() const { return *state_->output_names; }
const std::vector<TensorType>& CompiledGraph::output_types() const { return state_->output_types; }
Plan CompiledGraph::plan() const { return state_->program->plan(); }

Plan CompiledGraph::profile(const Feeds& feeds) const {
  Plan plan;
  state_->run(feeds, &plan);
  return plan;
}

Session Session::with_policy(PrecisionPolicy policy) const {
  Session session = *this;
  session.policy_ = policy;
  return session;
}

Session Session::with_threads(int threads) const {
  constexpr int kMostThreads = 1024;
  require(threads >= 0 && threads <= kMostThreads, "the number of threads is {}, but must be from 0 to {}", threads,
          kMostThreads);
  Session session = *this;
  session.threads_ = threads;
  return session;
}

Session Session::with_compute_units(ComputeUnits units) const {
  Session session = *this;
  session.compute_units_ = units;
  return session;
}

Device Session::device() const { return device_.kind == DeviceKind::Auto ? best_device() : device_; }

int Session::threads() const { return threads_ > 0 ? threads_ : default_thread_count(); }

CompiledGraph Session::compile(const Graph& graph) const {
  return CompiledGraph(std::make_shared<CompiledGraph::State>(graph, *this));
}

std::string version() { return COTAN_VERSION; }

}  // namespace cotan
