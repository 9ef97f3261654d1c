// Funcs made from other Funcs. Each builds the other's graph for its own call, and transforms that.
#include <ranges>
#include <utility>

#include "ir/flat_numbers.h"
#include "ir/node.h"
#include "ir/ties.h"
#include "ops/building.h"
#include "ops/rewrite.h"
#include "ops/weight_updates.h"
#include "runtime/func_state.h"
#include "transforms/differentiated.h"
#include "transforms/guarded_reads.h"
#include "transforms/random_keys.h"
#include "transforms/staging.h"
#include "transforms/training_mode.h"

namespace cotan {
namespace {

constexpr const char* kMappedAxis = "vmap";

/// The call that `outer` is being built for, as the first frame of another graph.
Frame inherited_frame(const Graph& outer) {
  Frame frame{.is_probe = state_of(outer).frames.front().is_probe};
  for (const Frame& enclosing : state_of(outer).frames) {
    for (const auto& [axis, size] : enclosing.axes) frame.axes[axis] = size;
    for (const auto& [name, argument] : enclosing.arguments) {
      frame.arguments[name] = {argument.type, argument.is_flat, argument.read};
    }
  }
  // A name of an axis binds only the builder that uses it, so arguments take precedence.
  if (state_of(outer).frames.size() > 1 && !state_of(outer).frames.back().arguments.empty()) frame.axes.clear();
  return frame;
}

/// Gives `inner` the mode of `outer`, with a key of its own.
void inherit_mode(Graph& inner, const Graph& outer, Mode::Statistics statistics) {
  Mode mode = mode_of(outer);
  const bool trains = mode.key && !mode.pinned;
  mode.key = trains ? std::optional(inner.input(kKeyInput, {2}, DType::U32).id()) : std::nullopt;
  mode.key_requests.clear();
  mode.statistics = statistics;
  mode_of(inner) = std::move(mode);
  if (is_differentiated(outer)) annotation<Differentiated>(inner);
  if (find_annotation<GuardedReads>(outer)) annotation<GuardedReads>(inner);
}

using Params = std::vector<Graph::Param>;

Params prefixed(const std::string& prefix, Params params) {
  for (Graph::Param& param : params) {
    param.name.insert(0, prefix);
    for (std::string& alias : param.aliases) alias.insert(0, prefix);
  }
  return params;
}

Value declare_like(const Graph& inner, const Graph::Param& param, Graph& outer) {
  const auto& [shape, dtype] = inner.type(param.id);
  return param.value ? outer.param(param.name, param.value, param) : outer.param(param.name, shape, dtype, param);
}

void hand_on_ties(const Graph& inner, Graph& outer, const std::string& prefix) {
  for (Tie tie : ties_of(inner)) {
    for (std::string* name : {&tie.name, &tie.original}) name->insert(0, prefix);
    add_ties(outer, {&tie, 1});
  }
}

/// Lets the builder of `inner` read computed values, where they follow from what `splice` will take from `outer` as it
/// is.
void share_stages(Graph& inner, Graph& outer, const Names& mapped, const std::string& prefix = {}) {
  stage_through(inner, outer, [&outer, mapped, prefix](const Value& declared) -> Value {
    const Graph& built = declared.graph();
    const Node& source = declared.node();
    const bool is_own_seed = source.name == kSeedInput && is_within_loop(outer);
    if (source.name == kKeyInput || is_own_seed || std::ranges::count(mapped, source.name.text(), &Name::text) > 0)
      return {};
    const auto& [shape, dtype] = source.results[0];
    if (const Graph::Input* input = find_input(built, source.name))
      return outer.input(input->name, shape, dtype, *input);
    hand_on_ties(built, outer, prefix);
    return declare_like(built, prefixed(prefix, {*find_param(built, source.name)})[0], outer);
  });
}

using AdaptInput = std::function<void(InputSpec&)>;

/// Builds `base` in `inner`. A probe of `outer` learns the inputs as `base` declares them, even if the build then
/// fails.
void build_for(const Definition& base, Graph& inner, Graph& outer, const AdaptInput& adapt = nullptr) {
  const auto report = [&] {
    for (InputSpec& input : state_of(inner).frames[0].declared) {
      if (adapt) adapt(input);
      for (Frame& enclosing : state_of(outer).frames) {
        const std::vector<std::string> seen = names_of(enclosing.declared);
        const bool is_new = std::find(seen.begin(), seen.end(), input.name) == seen.end();
        if (is_new) enclosing.declared.push_back(input);
      }
    }
  };
  try {
    base.build(inner);
  } catch (const Error&) {
    report();
    throw;
  }
  report();
  mode_of(outer).noise_requests = mode_of(inner).noise_requests;
}

/// Builds `base` in a graph of its own, which shares its parameters' names with `outer`.
Graph build_apart(const Definition& base, Graph& outer, Frame frame, Mode::Statistics statistics,
                  const Names& mapped = {}, const AdaptInput& adapt = nullptr) {
  Graph inner(base.name);
  state_of(inner).frames[0] = std::move(frame);
  inherit_mode(inner, outer, statistics);
  annotation<Ties>(inner).caller = &outer;
  share_stages(inner, outer, mapped);
  build_for(base, inner, outer, adapt);
  add_ties(outer, ties_of(inner));
  return inner;
}

/// Makes the second name of a tied parameter, where `wrt` has one, a parameter that is added to the original. At zero,
/// which `splice` puts in for it, its derivatives are those of the whole weight.
Graph with_offsets_for(const Graph& graph, const Names& wrt) {
  std::vector<Tie> named;
  for (const Name& name : wrt) {
    if (const Tie* tie = find_tie(graph, name.text); tie && !tie->is_apart) named.push_back(*tie);
  }
  if (named.empty()) return graph;
  Graph offset(graph.name());
  Rewriter rewriter(graph, offset);
  rewriter.declare_sources();
  for (const Tie& tie : named) {
    Value& weight = rewriter[find_param(graph, tie.original)->id];
    weight = weight + across(tie, offset.param(tie.name, tie.shape, weight.dtype()), weight.shape());
  }
  rewriter.run();
  rewriter.finish();
  return offset;
}

/// A trainer's patterns decide which batch norms follow the batches, and they know the names with the prefix.
void judge_norms_under(const std::string& prefix, Mode& mode) {
  if (!mode.follows_batches) return;
  mode.follows_batches = [prefix, enclosing = mode.follows_batches](const RunningNorm& norm) {
    Params& params = state_of(norm.mean.graph()).params;
    Params own = std::exchange(params, prefixed(prefix, params));
    const bool follows = enclosing(norm);
    params = std::move(own);
    return follows;
  };
}

/// Copies `inner` into `outer`, with `prefix` before the names of its parameters.
void splice(const Graph& inner, Graph& outer, const std::string& prefix = {}) {
  Rewriter rewriter(inner, outer);
  for (const Graph::Param& param : prefix.empty() ? Params() : prefixed(prefix, inner.params())) {
    rewriter[param.id] = declare_like(inner, param, outer);
  }
  if (const Graph::Input* key = find_input(inner, kKeyInput))  // under vmap, one for each entry
    rewriter[key->id] = random_bits(random_key(outer, "training/transform"), inner.type(key->id).shape);
  if (const Graph::Input* seed = find_input(inner, kSeedInput))
    rewriter[seed->id] = nested_seed(outer, inner.type(seed->id).shape);
  for (const Tie& tie : ties_of(outer)) {
    const Graph::Param* offset = tie.is_apart ? nullptr : find_param(inner, tie.name);
    if (offset && !rewriter[offset->id]) rewriter[offset->id] = zeros(outer, inner.type(offset->id));
  }
  rewriter.declare_sources();
  rewriter.run();
  for (const auto& [name, id] : inner.outputs()) outer.add_output(name, rewriter[id]);
  for (const auto& [param, next] : inner.updates()) add_update(rewriter[param], rewriter[next]);
}

/// Adds what the `Func`s around `outer` were given under `prefix`. Some of that, such as an update, shapes the graph.
void add_values_under(const std::string& prefix, const Graph& outer, ParamValues& values, int64_t calls) {
  for (const Frame& frame : state_of(outer).frames | std::views::reverse) {
    if (!frame.values) continue;
    const int64_t earlier = calls;
    for (const auto& [name, value] : *frame.values) {
      if (!name.starts_with(prefix)) continue;
      values.insert_or_assign(name.substr(prefix.size()), GivenValue{value, earlier + value.call});
      calls = std::max(calls, earlier + value.call);
    }
  }
  const Ties* ties = find_annotation<Ties>(outer);
  if (ties && ties->caller) add_values_under(prefix, *ties->caller, values, calls);
}

/// Tells `outer` of the tied and the quantized weights of `inner`, by their names there.
void hand_on_notes(const Graph& inner, Graph& outer, const std::string& prefix) {
  hand_on_ties(inner, outer, prefix);
  for (UpdatableWeight weight : updatable_weights(inner)) {
    for (std::string* name : {&weight.name, &weight.scales, &weight.zeros}) {
      if (!name->empty()) name->insert(0, prefix);
    }
    offer_update(outer, std::move(weight));
  }
}

/// Takes the first axis off the mapped arguments, and gives its size.
int64_t unmap_arguments(Frame& frame, const Names& inputs) {
  std::optional<int64_t> size;
  for (const Name& name : inputs) {
    const auto found = frame.arguments.find(name.text);
    if (found == frame.arguments.end()) continue;
    Argument& argument = found->second;
    const Shape shape = argument.type.shape;
    require(has_shape(argument) && shape.rank() > 0, "vmap: input \"{}\" must be a tensor with an axis to map",
            name.text);
    require(size.value_or(shape[0]) == shape[0], "vmap: input \"{}\" is {}, but another has {} entries", name.text,
            shape, size.value_or(0));
    size = shape[0];
    argument = {{std::span(shape.begin() + 1, shape.end()), argument.type.dtype}};
  }
  if (const auto axis = frame.axes.find(kMappedAxis); !size && axis != frame.axes.end()) size = axis->second;
  require(size || frame.is_probe, "vmap: none of the mapped inputs was given");
  return size.value_or(1);
}

}  // namespace

Func Func::derive(const char* transform, std::function<Graph(const Graph&)> apply) const {
  return rebuilt(fmt::format("{}({})", transform, name()),
                 [base = state_->definition, apply = std::move(apply)](Graph& outer) {
                   const bool is_whole = mode_of(outer).statistics == Mode::Statistics::Now;
                   const auto statistics = is_whole ? Mode::Statistics::Now : Mode::Statistics::Stored;
                   annotation<Differentiated>(outer);
                   splice(apply(build_apart(*base, outer, inherited_frame(outer), statistics)), outer);
                 });
}

Func Func::rebuilt(std::string name, std::function<void(Graph&)> builder) const {
  auto definition = std::make_shared<Definition>(std::move(name), std::move(builder));
  definition->boundary = state_->definition->boundary;
  return Func(std::make_shared<State>(std::move(definition), state_->weights));
}

Func Func::with_outputs(std::vector<std::string> names) const {
  return rebuilt(name(), [base = state_->definition, names = std::move(names)](Graph& graph) {
    base->build(graph);
    std::vector<Graph::Output> outputs;
    for (const std::string& wanted : names) {
      const Port* port = base->boundary.find(wanted);
      const auto is_part = [&](const Graph::Output& output) { return port && port->is_carried_by(output.name); };
      if (std::ranges::any_of(graph.outputs(), is_part)) {
        std::ranges::copy_if(graph.outputs(), std::back_inserter(outputs), is_part);
        continue;
      }
      const Value value = graph.find(wanted);
      if (!value) {
        std::vector<std::string> known = names_of(graph.outputs());
        for (const NamedValues& labels : state_of(graph).labels)
          std::ranges::copy_if(labels.names.names(), std::back_inserter(known),
                               [&](const std::string& label) { return labels.find(label).has_value(); });
        std::sort(known.begin() + std::ssize(graph.outputs()), known.end());
        fail(ErrorKind::InvalidArgument, "\"{}\" has no value \"{}\"; {}", base->name, wanted, suggest(wanted, known));
      }
      outputs.push_back({wanted, value.id()});
    }
    graph.set_outputs({});
    for (const auto& [output, id] : outputs) graph.add_output(output, graph.value(id));
  });
}

Func Func::with_prefix(const std::string& prefix) const {
  if (prefix.empty()) return *this;
  const auto builder = [base = state_->definition, weights = state_->weights, prefix](Graph& outer) {
    ParamValues values = weights->values;
    add_values_under(prefix, outer, values, weights->calls);
    Graph inner(base->name);
    state_of(inner).frames[0] = inherited_frame(outer);
    state_of(inner).frames[0].values = &values;
    inherit_mode(inner, outer, mode_of(outer).statistics);
    judge_norms_under(prefix, mode_of(inner));
    share_stages(inner, outer, {}, prefix);
    build_for(*base, inner, outer);
    hand_on_notes(inner, outer, prefix);
    splice(inner, outer, prefix);
  };
  return with_boundary(define(prefix + name(), builder), boundary_of(*this));
}

Func Func::grad(const Names& wrt, const GradOptions& options) const {
  return derive("grad", [=](const Graph& graph) {
    Graph gradient = grad_with_loss(with_offsets_for(graph, wrt), wrt, options);
    const auto& outputs = gradient.outputs();
    state_of(gradient).frames[0].set_outputs({outputs.end() - std::ssize(wrt), outputs.end()});
    return gradient;
  });
}

Func Func::value_and_grad(const Names& wrt, const GradOptions& options) const {
  return derive("value_and_grad",
                [=](const Graph& graph) { return grad_with_loss(with_offsets_for(graph, wrt), wrt, options); });
}

Func Func::jvp(const Names& wrt) const {
  return derive("jvp", [=](const Graph& graph) { return cotan::jvp(with_offsets_for(graph, wrt), wrt); });
}

Func Func::hvp(const Names& wrt, const GradOptions& options) const {
  return derive("hvp", [=](const Graph& graph) { return cotan::hvp(with_offsets_for(graph, wrt), wrt, options); });
}

Func Func::jacobian(const Names& wrt, const GradOptions& options) const {
  return derive("jacobian",
                [=](const Graph& graph) { return cotan::jacobian(with_offsets_for(graph, wrt), wrt, options); });
}

Func Func::vmap(const Names& inputs) const {
  return rebuilt(fmt::format("vmap({})", name()), [base = state_->definition, inputs](Graph& outer) {
    Frame frame = inherited_frame(outer);
    const int64_t size = unmap_arguments(frame, inputs);
    // Mapped inputs are rows of one batch, whose statistics span them all. Mapped parameters are models of their own.
    const bool maps_rows = std::ranges::all_of(inputs, [&](const Name& name) { return is_fed(outer, name.text); });
    const Mode::Statistics enclosing = mode_of(outer).statistics;
    const bool starts_waiting = maps_rows && enclosing == Mode::Statistics::Now;
    const Mode::Statistics statistics = starts_waiting ? Mode::Statistics::Later : enclosing;
    Names varying = inputs;
    varying.emplace_back(kSeedInput);
    const Graph inner = build_apart(*base, outer, std::move(frame), statistics, varying, [&](InputSpec& input) {
      const auto is_this = [&](const Name& name) { return name.text == input.name; };
      if (std::any_of(inputs.begin(), inputs.end(), is_this)) input.shape.insert(input.shape.begin(), Dim(kMappedAxis));
    });
    Names mapped = inputs;
    for (const char* source : {kKeyInput, kSeedInput}) {  // each entry draws its own numbers
      if (find_input(inner, source) && std::ranges::count(inputs, source, &Name::text) == 0)
        mapped.emplace_back(source);
    }
    const Graph whole = cotan::vmap(inner, mapped, size);
    splice(starts_waiting && has_waiting_batch_norms(whole) ? complete_batch_norms(whole) : whole, outer);
  });
}

}  // namespace cotan
