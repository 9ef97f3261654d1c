// The walk over a model's nodes, and the declarations of its inputs and outputs.
#include "formats/onnx/import/scope.h"

#include <fmt/format.h>

#include <unordered_set>

#include "formats/onnx/import/ops/casts.h"
#include "formats/onnx/import/ports.h"
#include "formats/onnx/import/straight_through.h"
#include "formats/onnx/import/strings.h"
#include "formats/onnx/import/walk.h"
#include "formats/onnx/import/weights.h"
#include "ir/graph_state.h"
#include "ir/interface_only.h"
#include "transforms/decoder/annotations.h"
#include "transforms/random_keys.h"

namespace cotan::onnx {
namespace {

constexpr size_t kMaxSteps = 200000;        // nodes and iterations within subgraphs, which take under a second
constexpr size_t kMaxBuiltNodes = 8000000;  // one of the file's nodes may become many
constexpr size_t kMostObstacles = 10;       // in one message

/// An input whose rank the file leaves open takes that of its argument.
Dims shape_of(const ValueInfo& input, const Graph& graph) {
  if (input.shape) return *input.shape;
  const auto& arguments = state_of(graph).frames.back().arguments;
  const auto argument = arguments.find(input.name);
  Dims dims;
  dims.assign(argument == arguments.end() ? 1 : argument->second.type.shape.rank(), Dim(""));
  return dims;
}

/// Exporters give one name to axes that differ, and ONNX Runtime lets that pass. So such a conflict is only noted, as
/// the likely cause if the build then fails.
Value declare_input(Scope& scope, const ValueInfo& input, DType dtype, const InputOptions& options) {
  Dims shape = shape_of(input, scope.graph());
  try {
    return scope.graph().input(input.name, shape, dtype, options);
  } catch (const Error& error) {
    for (Dim& dim : shape) dim.name.clear();
    try {
      const Value unnamed = scope.graph().input(input.name, shape, dtype, options);
      scope.note_conflict(error);
      return unnamed;
    } catch (const Error&) {
      throw Error(error.kind(), error.what());  // the names were not at fault, and say more
    }
  }
}

void declare_inputs(Scope& scope) {
  Graph& graph = scope.graph();
  const GraphDef& definition = scope.source().graph;
  std::unordered_set<std::string_view> stored;
  for (const StoredTensor& initializer : definition.initializers) stored.insert(initializer.name);
  for (const ValueInfo& input : definition.inputs) {
    if (stored.contains(input.name) && !is_overridden(scope.source(), graph, input.name)) continue;
    const std::optional<DType> dtype = value_dtype(input.type);
    if (!dtype && input.type != ElementType::String) fail(ErrorKind::BadFile, "input \"{}\" has no type", input.name);
    const Port* port = scope.source().boundary.find(input.name);
    if (port && (port->has_strings || port->kind != Port::Kind::Tensor)) {
      scope.define(input.name, declare_port(graph, *port, input, dtype.value_or(DType::U8)));
    } else if (input.kind != ValueInfo::Kind::OptionalTensor) {
      scope.define(input.name, declare_input(scope, input, *dtype, {}));
    } else if (is_fed(graph, input.name) || state_of(graph).frames.back().is_probe) {
      scope.define(input.name, declare_input(scope, input, *dtype, {.fill = 0}));
    } else {
      scope.define(input.name, {});
    }
  }
}

/// Defines each result and output as a value that nothing can be computed from.
Items build_interface(Scope& scope, const Source& source) {
  const auto define = [&](const std::string& name) {
    if (const Item* item = scope.find(name); !item || !item->tensor)
      scope.define(name, scope.graph().full(Ints(kMaxRank, 3), 0, DType::U16));
  };
  for (const StoredTensor& tensor : source.graph.initializers) scope.define(tensor.name, scope.stored(tensor));
  for (const NodeDef& node : source.graph.nodes) std::ranges::for_each(node.outputs, define);
  Items outputs;
  for (const ValueInfo& output : source.graph.outputs) {
    define(output.name);
    outputs.push_back(*scope.find(output.name));
  }
  return outputs;
}

AcceptedShapes::Shapes input_shapes(const Scope& scope) {
  AcceptedShapes::Shapes shapes;
  for (const ValueInfo& input : scope.source().graph.inputs) {
    if (const Item* item = scope.find(input.name); item && item->tensor) shapes[input.name] = item->tensor.shape();
  }
  return shapes;
}

struct OpenBranches {
  int count = 0;
};

bool wants_interface_only(const Graph& graph) {
  const std::vector<std::any>& annotations = state_of(graph).annotations;
  return !annotations.empty() && annotations[0].type() == typeid(InterfaceOnly);
}

void build_in(Scope& scope, const std::shared_ptr<const Source>& source) {
  Graph& graph = scope.graph();
  ImportRecord record{source, static_cast<uint32_t>(graph.nodes().size())};
  declare_inputs(scope);
  if (source->may_draw) declare_seed(graph);
  scope.declare_weights();  // every signature has them all, whichever branches it takes
  const Items outputs = wants_interface_only(graph) ? build_interface(scope, *source) : scope.run();
  if (!wants_interface_only(graph)) source->accepted.offer(input_shapes(scope));

  scope.publish(record);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::string& name = source->graph.outputs[i].name;
    add_output(graph, name, outputs[i], wants_interface_only(graph) ? nullptr : source->boundary.find(name));
  }
  record.outputs = graph.outputs();
  record.end_node = graph.nodes().size();
  record.callers = state_of(graph).frames.size() - 1;
  annotation<decoder::ShowsItsBranches>(graph).callers = record.callers;
  state_of(graph).annotations.emplace_back(std::move(record));
}

}  // namespace

void build(const std::shared_ptr<const Source>& source, Graph& graph) {
  Scope::Build build{*source, graph};
  Scope scope(build, source->graph);
  try {
    build_in(scope, source);
  } catch (const Error& error) {
    if (!build.conflict || error.kind() != ErrorKind::InvalidArgument ||
        build.conflict->what() == std::string(error.what()))
      fail(error.kind(), "{}: {}", source->origin, error.what());
    fail(error.kind(), "{}: {}. The cause may be that {}", source->origin, error.what(), build.conflict->what());
  }
}

UndecidedBranch::UndecidedBranch(Graph& graph) : graph_(graph) { ++annotation<OpenBranches>(graph).count; }
UndecidedBranch::~UndecidedBranch() { --annotation<OpenBranches>(graph_).count; }

bool UndecidedBranch::is_open(const Graph& graph) {
  const OpenBranches* open = find_annotation<OpenBranches>(graph);
  return open && open->count > 0;
}

Scope::Scope(Build& build, const GraphDef& definition, const Scope* outer)
    : build_(build),
      outer_(outer),
      own_numbering_(source().numberings.contains(&definition) ? nullptr : std::make_unique<Numbering>(definition)),
      numbering_(own_numbering_ ? *own_numbering_ : source().numberings.at(&definition)),
      items_(numbering_.names.size()) {}

void Scope::define(const std::string& name, Item item) {
  if (!name.empty()) define(numbering_.places.at(name), std::move(item));
}

void Scope::define(Numbering::Place place, Item item) {
  if (place != Numbering::kAbsent) items_[place] = std::move(item);
}

const Item* Scope::find(std::string_view name) const {
  if (const std::optional<size_t> place = numbering_.places.find(name)) return find(*place);
  return outer_ ? outer_->find(name) : nullptr;
}

const Item* Scope::find(Numbering::Place place) const {
  if (items_[place]) return &*items_[place];
  return outer_ ? outer_->find(numbering_.names[place]) : nullptr;
}

void Scope::publish(ImportRecord& record) const {
  record.values = {numbering_.places, std::vector<std::optional<ValueId>>(items_.size())};
  NamedValues labels = record.values;
  for (size_t place = 0; place < items_.size(); ++place) {
    const std::optional<Item>& item = items_[place];
    if (!item) continue;
    if (item->tensor) labels.values[place] = record.values.values[place] = item->tensor.id();
    if (item->strings || item->maps) labels.values[place] = (item->strings ? item->strings : item->maps).id();
  }
  for (const auto& [name, narrow] : narrow_) record.narrow_types[name] = narrow.type;
  state_of(graph()).labels.push_back(std::move(labels));
}

void Scope::declare_weights() { build_.weights = onnx::declare_weights(source(), graph()); }

Value Scope::stored(const StoredTensor& tensor) {
  Value& value = build_.stored[&tensor];
  if (value) return value;
  const std::string& name = tensor.parameter;
  value = name.empty() ? graph().constant(tensor.value) : build_.weights.at(name);
  return value;
}

void Scope::note_type(const std::string& name, ElementType type, Narrow::Form form) {
  if (!is_narrow(type)) return;
  narrow_[name] = {type, form};
  build_.has_narrow_values = true;
}

const Scope::Narrow* Scope::find_narrow(std::string_view name) const {
  if (!build_.has_narrow_values) return nullptr;
  const std::optional<size_t> place = numbering_.places.find(name);
  if (outer_ && !(place && items_[*place])) return outer_->find_narrow(name);
  const auto found = narrow_.find(name);
  return found == narrow_.end() ? nullptr : &found->second;
}

Value Scope::unrounded(const Value& quantized) const {
  const auto found = build_.unrounded.find(quantized.id());
  return found == build_.unrounded.end() ? Value() : found->second;
}

Item Scope::as_input(std::string_view name, const Item& item) const {
  const Narrow* narrow = item.tensor ? find_narrow(name) : nullptr;
  if (!narrow || narrow->form == Narrow::Form::Numbers) return item;
  const NumberFormat& format = *find_format(narrow->type);
  if (narrow->form == Narrow::Form::Stored) return unpack(format, item.tensor);
  return round_to(format, item.tensor, {.saturates = false, .direction = Rounding::Direction::Nearest});
}

void Scope::count_step() {
  if (outer_ && ++build_.steps > kMaxSteps)
    fail(ErrorKind::Unsupported, "its loops and branches unroll to more than the limit, {} nodes", kMaxSteps);
  if (graph().nodes().size() > kMaxBuiltNodes)
    fail(ErrorKind::Unsupported, "it becomes more than the limit, {} ops", kMaxBuiltNodes);
}

Items Scope::run() {
  count_step();
  const GraphDef& definition = numbering_.graph;
  for (const ValueInfo& input : definition.inputs)
    note_type(input.name, input.type, outer_ ? Narrow::Form::Numbers : Narrow::Form::Fed);
  for (size_t i = 0; i < definition.initializers.size(); ++i) {
    const StoredTensor& initializer = definition.initializers[i];
    const Numbering::Place place = numbering_.initializers[i];
    if (place == Numbering::kAbsent || items_[place]) continue;
    const Value value = stored(initializer);
    define(place, initializer.type == ElementType::String ? as_strings(value) : value);
    note_type(initializer.name, initializer.type, Narrow::Form::Stored);
  }
  for (Walk walk(*this); const std::optional<size_t> step = walk.next();)
    run(definition.nodes[*step], numbering_.steps[*step]);
  if (!outer_ && !build_.obstacles.empty())
    throw Error(ErrorKind::Unsupported, fmt::format("{}", fmt::join(build_.obstacles, "; and ")));
  Items outputs;
  for (const ValueInfo& output : definition.outputs) {
    const Item* item = find(output.name);
    if (!item) fail(ErrorKind::BadFile, "no node computes the output \"{}\"", output.name);
    if (const Narrow* narrow = outer_ ? find_narrow(output.name) : nullptr; narrow && narrow->type != output.type)
      fail(ErrorKind::Unsupported, "its graph must declare that \"{}\" is {}", output.name, type_name(narrow->type));
    outputs.push_back(as_input(output.name, *item));
  }
  return outputs;
}

void Scope::run(const NodeDef& node, const Numbering::Step& step) {
  if (outer_) return build(node, step);
  Strings& obstacles = build_.obstacles;
  bool is_blocked = false;
  if (!obstacles.empty()) for_each_read(node, [&](const std::string& name) { is_blocked = is_blocked || !find(name); });
  if (is_blocked || obstacles.size() == kMostObstacles) return;
  try {
    build(node, step);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::Unsupported && (obstacles.empty() || error.kind() == ErrorKind::Stopped)) throw;
    if (std::ranges::count(obstacles, error.what()) == 0) obstacles.emplace_back(error.what());
  }
}

void Scope::build(const NodeDef& node, const Numbering::Step& step) {
  count_step();
  Items inputs(step.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (step.inputs[i] == Numbering::kAbsent) continue;
    const Item* item = find(step.inputs[i]);
    if (!item) {
      fail(ErrorKind::BadFile, "{}: nothing computes its input \"{}\"",
           describe_node(node.op_type, node.display_name()), node.inputs[i]);
    }
    inputs[i] = as_input(numbering_.names[step.inputs[i]], *item);
  }

  const std::optional<Digest> key =
      step.arithmetic ? build_.arithmetic.key_of(node, *step.arithmetic, inputs) : std::nullopt;
  if (const Value earlier = key ? build_.arithmetic.find(*key) : Value()) return define(step.outputs[0], earlier);

  const NameScope named(graph(), step.name);
  const Call call(*this, node, std::move(inputs));
  Items outputs;
  try {
    outputs = call.build();
    carry_unrounded(call, outputs);
  } catch (const Error& error) {
    // Ops name the node themselves, but shapes and tensors know of none.
    if (std::string_view(error.what()).find("(node \"") != std::string_view::npos) throw;
    fail(error.kind(), "{}: {}", describe_node(node.op_type, node.display_name()), error.what());
  }
  if (key) build_.arithmetic.add(*key, outputs.at(0).tensor);
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    if (!call.wants_output(i)) continue;
    if (i >= outputs.size()) call.refuse(fmt::format("output {}, \"{}\", is not supported", i, node.outputs[i]));
    define(step.outputs[i], std::move(outputs[i]));
    const Value packed = node.op_type == "Identity" ? call.packed(0) : Value();
    if (packed) define(step.outputs[i], packed);
    const bool is_stored = packed || node.op_type == "Constant";
    note_type(node.outputs[i], output_type(call, i), is_stored ? Narrow::Form::Stored : Narrow::Form::Numbers);
  }
}

}  // namespace cotan::onnx
