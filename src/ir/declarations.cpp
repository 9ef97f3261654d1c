// Declaring inputs and parameters. In a Func's builder, this is where the call settles dynamic axes.
#include "ir/bare.h"
#include "ir/elements.h"
#include "ir/flat_numbers.h"
#include "ir/node.h"
#include "ir/same_data.h"
#include "ir/ties.h"

namespace cotan {
namespace {

constexpr int64_t kUnknown = -1;

/// Gives the one size that is still unknown, from a count of flat numbers.
void settle_from_count(const InputSpec& input, int64_t count, Ints& sizes) {
  const auto unknown = std::count(sizes.begin(), sizes.end(), kUnknown);
  if (unknown == 0) return;
  int64_t rest = 1;
  for (const int64_t size : sizes) rest *= size == kUnknown ? 1 : size;
  require(unknown == 1 && rest > 0 && count % rest == 0,
          "input \"{}\" is {}, and {} flat numbers do not settle that shape", input.name, input.shape, count);
  *std::find(sizes.begin(), sizes.end(), kUnknown) = count / rest;
}

bool has_dims(const Ints& sizes, const Dims& dims) {
  return std::ranges::equal(sizes, dims,
                            [](int64_t size, const Dim& dim) { return dim.is_dynamic || dim.size == size; });
}

void settle_from_shape(const InputSpec& input, const Shape& given, Ints& sizes) {
  sizes = given.to_vector();
  if (has_dims(sizes, input.shape)) return;
  if (sizes.size() >= 4) std::rotate(sizes.begin() + 1, sizes.end() - 1, sizes.end());
  fail(ErrorKind::InvalidArgument, "input \"{}\" must have shape {}, but was given {}{}", input.name, input.shape,
       given, has_dims(sizes, input.shape) ? ", with its channels last; move them to axis 1" : "");
}

/// The size of a dynamic axis that no argument shows, from the frames that enclose the call.
int64_t inherited_size(const std::vector<Frame>& frames, const InputSpec& input, const Dim& dim) {
  for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
    if (const auto found = frame->axes.find(dim.name); found != frame->axes.end()) return found->second;
  }
  require(frames.front().is_probe, "input \"{}\" is {} and was not given, so nothing sizes its dynamic axes",
          input.name, input.shape);
  return 1;
}

Shape settle_shape(std::vector<Frame>& frames, const InputSpec& input, const Argument* argument) {
  auto& axes = frames.back().axes;
  Ints sizes;
  for (const Dim& dim : input.shape) {
    require(dim.size >= 0, "input \"{}\": a size in {} is negative; a dynamic axis is a Dim", input.name, input.shape);
    if (!dim.is_dynamic) {
      sizes.push_back(dim.size);
    } else if (!argument) {
      sizes.push_back(inherited_size(frames, input, dim));
    } else {
      sizes.push_back(axes.contains(dim.name) ? axes[dim.name] : kUnknown);
    }
  }
  if (argument && !has_shape(*argument)) settle_from_count(input, argument->type.shape.element_count(), sizes);
  if (argument && has_shape(*argument)) settle_from_shape(input, argument->type.shape, sizes);

  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    const std::string& name = input.shape[axis].name;
    if (name.empty()) continue;
    const int64_t settled = axes.try_emplace(name, sizes[axis]).first->second;
    require(settled == sizes[axis], "input \"{}\" is {} and was given {}, but axis \"{}\" is {} elsewhere", input.name,
            input.shape, sizes, name, settled);
  }
  return sizes;
}

void require_fresh(const Graph& graph, const std::string& name) {
  require(!name.empty(), "an input or parameter needs a name");
  require(!find_input(graph, name) && !find_param(graph, name), "graph \"{}\" already has a different \"{}\"",
          graph.name(), name);
}

Value declare_param(Graph& graph, const std::string& name, const TensorType& type, Tensor initial,
                    const ParamOptions& options) {
  GraphState& state = state_of(graph);
  const Graph::Param* existing = find_param(graph, name);
  if (!existing || graph.type(existing->id) != type) {
    require_fresh(graph, name);
    require_untied(graph, name);
    const ValueId id = append_first(graph, {OpKind::Parameter, {}, {type}, name, {}}).id();
    state.param_index.add(name);
    state.params.push_back({options, name, id, {}});
  }
  Graph::Param& param = existing ? state.params[existing - state.params.data()] : state.params.back();
  if (Tensor given = given_value(graph, name, type)) initial = std::move(given);
  if (!param.value) {
    param.value = std::move(initial).frozen();
  } else if (initial) {
    require(same_data(param.value, initial),
            "parameter \"{}\" is declared twice with different values; models in one graph share parameters by name",
            name);
  }
  return graph.value(param.id);
}

}  // namespace

Value Graph::input(const std::string& name, const Dims& shape, DType dtype, const InputOptions& options) {
  GraphState& graph = state();
  const InputSpec spec{name, shape, dtype, options.fill.has_value()};
  require(!options.fill || fits(*options.fill, dtype), "input \"{}\": {} cannot hold its fill value", name, dtype);

  // An input that a nested call has no argument for is an input of the builder that made the call.
  const Argument* argument = nullptr;
  for (auto frame = graph.frames.rbegin(); frame != graph.frames.rend() && !argument; ++frame) {
    const auto same_name = [&](const InputSpec& other) { return other.name == name; };
    const bool is_needed = graph.frames.size() > 1 || frame->is_probe;
    if (is_needed && std::none_of(frame->declared.begin(), frame->declared.end(), same_name)) {
      frame->declared.push_back(spec);
    }
    if (const auto found = frame->arguments.find(name); found != frame->arguments.end()) argument = &found->second;
  }
  const TensorType type{settle_shape(graph.frames, spec, argument), dtype};

  if (argument && argument->value) {
    Value given = meet(argument->value, dtype, "call");
    require(given.type() == type, "input \"{}\" must be {}, but was given {}", name, type, argument->type);
    return given;
  }
  const Input* existing = find_input(*this, name);
  if (existing && this->type(existing->id) == type) return value(existing->id);
  require_fresh(*this, name);
  Value declared = append_first(*this, {OpKind::Input, {}, {type}, name, {}});
  graph.input_index.add(name);
  graph.inputs.push_back({options, name, declared.id()});
  return declared;
}

Value Graph::param(const std::string& name, const Shape& shape, DType dtype, const ParamOptions& options) {
  return declare_param(*this, name, {shape, dtype}, {}, options);
}

Value Graph::param(const std::string& name, Tensor initial, const ParamOptions& options) {
  require(bool(initial), "parameter \"{}\" was given a null tensor", name);
  const TensorType declared = initial.type();
  return declare_param(*this, name, declared, std::move(initial), options);
}

void Graph::bind(const Name& param, TensorArg value) {
  const Value source = find_source(*this, param);
  require(source.node().kind == OpKind::Parameter, "\"{}\" is an input, not a parameter", param.text);
  value.tensor = conform(value, source.type(), "parameter", param.text);
  state().params[state().param_index.at(param.text)].value = std::move(value.tensor).frozen();
}

bool is_fed(const Graph& graph, std::string_view input) {
  const auto& frames = state_of(graph).frames;
  return std::any_of(frames.begin(), frames.end(), [&](const Frame& frame) { return frame.arguments.contains(input); });
}

const Graph::Input* find_input(const Graph& graph, std::string_view name) {
  const std::optional<size_t> place = state_of(graph).input_index.find(name);
  return place ? &graph.inputs()[*place] : nullptr;
}

const Graph::Param* find_param(const Graph& graph, std::string_view name) {
  const std::optional<size_t> place = state_of(graph).param_index.find(name);
  return place ? &graph.params()[*place] : nullptr;
}

Value find_source(const Graph& graph, const Name& name) {
  if (const auto* input = find_input(graph, name.text)) return graph.value(input->id);
  if (const auto* param = find_param(graph, name.text)) return graph.value(param->id);
  std::vector<std::string> known = names_of(graph.inputs());
  for (const auto& param : graph.params()) known.push_back(param.name);
  fail(ErrorKind::InvalidArgument, "\"{}\" has no input or parameter \"{}\"; {}", graph.name(), name.text,
       suggest(name.text, known));
}

}  // namespace cotan
