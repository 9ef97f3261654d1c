// What a Func declares, learnt by running its builder on no data.
#include "ir/fail.h"
#include "ir/format.h"
#include "ir/interface_only.h"
#include "ir/node.h"
#include "ir/ties.h"
#include "runtime/func_state.h"
#include "transforms/guesses.h"
#include "transforms/training_mode.h"

namespace cotan {
namespace {

/// For every dynamic axis. Most models take the first, and those that downsample one of the others.
constexpr int64_t kProbeSizes[] = {1, 32, 224};
constexpr int64_t kLongProbe = 2049;  // just past a round length

struct Probe {
  int64_t size = 1;
  const ParamValues* values = nullptr;
  bool is_training = false;
  bool is_interface_only = false;
  bool guesses_values = false;
};

/// An annotation: the builder has read a value that was made up.
struct Guessed {};

/// Values other than counts are guessed only as a last resort.
Staging guesses_for(Graph& graph, bool guesses_values) {
  return guessing(guesses_values, [&state = state_of(graph)] { annotation<Guessed>(*state.owner); });
}

/// A builder may refuse made-up sizes with a standard exception too. Others, such as Python's interrupts, pass.
void run_builder(const Definition& definition, Graph& graph) try { definition.build(graph); } catch (const Error&) {
  throw;
} catch (const std::logic_error& refusal) {
  throw Error(ErrorKind::InvalidArgument, refusal.what());
} catch (const std::runtime_error& refusal) {
  throw Error(ErrorKind::InvalidArgument, refusal.what());
}

Graph build_probe(const Definition& definition, const Probe& probe) {
  Graph graph(definition.name);
  if (probe.is_interface_only) state_of(graph).annotations.emplace_back(InterfaceOnly{});
  if (probe.is_training) {
    const Value key = graph.full({2}, 0, DType::U32);
    mode_of(graph).key = key.id();
    mode_of(graph).follows_batches = [](const RunningNorm& /*norm*/) { return false; };
  }
  Frame& frame = state_of(graph).frames[0];
  frame.is_probe = true;
  frame.values = probe.values;
  for (const InputSpec& input : probe.size > 1 ? inputs_of(definition) : std::vector<InputSpec>()) {
    for (const Dim& dim : input.shape) frame.axes[dim.name] = probe.size;
  }
  set_staging(graph, guesses_for(graph, probe.is_interface_only || probe.guesses_values));
  run_builder(definition, graph);
  end_staging(graph);
  state_of(graph).frames[0].values = nullptr;
  return graph;
}

/// At the first size that the model takes, from `probe.size` on.
std::optional<Graph> at_some_size(const Definition& definition, Probe& probe) {
  for (const int64_t size : kProbeSizes) {
    if (size < probe.size) continue;
    probe.size = size;
    try {
      return build_probe(definition, probe);
    } catch (const Error&) {
      continue;
    }
  }
  return std::nullopt;
}

/// An imported model that takes no size still has its names. What is built on it needs its shapes, if only guessed.
Graph first_that_builds(const Definition& definition, Probe probe) {
  Probe guessed = probe;
  guessed.guesses_values = true;
  if (std::optional<Graph> graph = at_some_size(definition, probe)) return std::move(*graph);
  try {
    probe.is_interface_only = true;
    return build_probe(definition, probe);
  } catch (const Error&) {
    if (std::optional<Graph> graph = at_some_size(definition, guessed)) return std::move(*graph);
    throw;
  }
}

Listing list(const Definition& definition, const Probe& probe) {
  const Graph graph = first_that_builds(definition, probe);
  Listing listing{.outputs = std::make_shared<std::vector<std::string>>(names_of(graph.outputs())),
                  .param_names = names_of(graph.params()),
                  .is_guessed = find_annotation<Guessed>(graph) != nullptr};
  for (const Graph::Param& param : graph.params()) listing.params.push_back({param, param.name, graph.type(param.id)});
  for (const Tie& tie : ties_of(graph)) listing.param_names.push_back(tie.name);
  std::ranges::sort(listing.param_names);
  return listing;
}

/// Null if the listing has all the names.
const std::string* first_stray(const Listing& listing, const std::vector<std::string>& names) {
  const auto is_listed = [&](const std::string& name) { return std::ranges::binary_search(listing.param_names, name); };
  const auto stray = std::ranges::find_if_not(names, is_listed);
  return stray == names.end() ? nullptr : &*stray;
}

/// Some parameters, such as a weight's low-rank update, are there only when they are given.
Listing listing_with_values(const Func::State& func) {
  const ParamValues& values = func.weights->values;
  return values.empty() ? listing_of(*func.definition) : list(*func.definition, {.values = &values});
}

/// A builder may take another way from some length on. One that refuses this length has no other parameters there.
bool has_others_when_long(const Func::State& func, const Listing& usual) try {
  const Graph graph =
      build_probe(*func.definition, {.size = kLongProbe, .values = &func.weights->values, .is_interface_only = true});
  return first_stray(usual, names_of(graph.params())) != nullptr;
} catch (const Error&) {
  return false;
}

/// Nothing if the names are fine, or if only a call can tell: when the builder needs one, or declares other parameters
/// for other calls.
std::optional<std::string> describe_stray(const Func::State& func, const std::vector<std::string>& names) try {
  const Definition& definition = *func.definition;
  if (!first_stray(listing_of(definition), names)) return std::nullopt;
  const Listing small = listing_with_values(func);
  const std::string* stray = first_stray(small, names);
  if (!stray || small.is_guessed) return std::nullopt;
  const Listing large =
      list(definition, {.size = kProbeSizes[1], .values = &func.weights->values, .is_training = true});
  if (large.param_names != small.param_names || has_others_when_long(func, small)) return std::nullopt;
  return fmt::format("\"{}\" has no parameter \"{}\"; {}", definition.name, *stray, suggest(*stray, small.param_names));
} catch (const std::exception&) {
  return std::nullopt;
}

std::vector<InputSpec> probe_inputs(const Definition& definition) {
  Graph graph(definition.name);
  state_of(graph).frames[0].is_probe = true;
  set_staging(graph, guesses_for(graph, /*guesses_values=*/false));
  try {
    run_builder(definition, graph);
  } catch (const Error&) {
    if (state_of(graph).frames[0].declared.empty()) throw;
  }
  return state_of(graph).frames[0].declared;
}

/// Builds outside the lock, since a builder may take long, or wait for a lock of its own.
template <class T, class Find>
const T& remembered(const Definition& definition, std::optional<T>& known, const Find& find) {
  std::unique_lock lock(definition.listing_mutex);
  if (known) return *known;
  lock.unlock();
  T found = find();
  lock.lock();
  if (!known) known = std::move(found);
  return *known;
}

}  // namespace

const std::vector<InputSpec>& inputs_of(const Definition& definition) {
  return remembered(definition, definition.inputs, [&] { return probe_inputs(definition); });
}

const Listing& listing_of(const Definition& definition) {
  return remembered(definition, definition.listing, [&] { return list(definition, {}); });
}

Graph Func::State::some_graph(const Func& func) {
  return first_that_builds(*func.state_->definition, {.values = &func.state_->weights->values});
}

std::vector<InputSpec> Func::inputs() const { return inputs_of(*state_->definition); }
std::vector<std::string> Func::outputs() const { return *listing_of(*state_->definition).outputs; }
std::vector<ParamSpec> Func::params() const { return listing_with_values(*state_).params; }

Func Func::with_params(Feeds values) const {
  const std::vector<std::string> names = names_of(values);
  Func result = State::with_values(*this, std::move(values));
  if (names.empty()) return result;
  if (const std::optional<std::string> fault = describe_stray(*result.state_, names))
    throw Error(ErrorKind::InvalidArgument, *fault);
  return result;
}

}  // namespace cotan
