// Session and CompiledGraph: a program together with its own parameters.
#include "backends/cpu/platform.h"
#include "cotan/cotan.h"
#include "ir/elements.h"
#include "ir/graph_state.h"
#include "ir/node.h"
#include "runtime/program.h"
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
  std::shared_ptr<const Program> program;
  ParameterStore store;

  State(const Graph& graph, const Session& session) : program(compile(graph, session)), store(session.device()) {}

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

Results CompiledGraph::run(const Feeds& feeds) const {
  return state_->program->named(state_->program->run(state_->store, feeds));
}

void CompiledGraph::run(const Feeds& feeds, std::span<const Tensor> outputs) const {
  state_->program->run(state_->store, feeds, outputs);
}

Device CompiledGraph::device() const { return state_->program->options().device; }
const std::vector<std::string>& CompiledGraph::output_names() const { return state_->program->output_names(); }
const std::vector<TensorType>& CompiledGraph::output_types() const { return state_->program->output_types(); }
Plan CompiledGraph::plan() const { return state_->program->plan(); }

Plan CompiledGraph::profile(const Feeds& feeds) const {
  Plan plan;
  state_->program->run(state_->store, feeds, &plan);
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

int Session::threads() const {
  static const int cores = cpu::available_cores();
  return threads_ > 0 ? threads_ : cores;
}

CompiledGraph Session::compile(const Graph& graph) const {
  return CompiledGraph(std::make_shared<CompiledGraph::State>(graph, *this));
}

std::string version() { return COTAN_VERSION; }

}  // namespace cotan
