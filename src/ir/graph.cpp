// A graph's ownership, its constants and outputs, and lookup by name.
#include <utility>

#include "ir/bare.h"
#include "ir/elements.h"
#include "ir/graph_state.h"
#include "ir/node.h"

namespace cotan {

Graph& Value::graph() const {
  if (!state_) fail_as_null();
  require(state_->owner, "a Value has outlived its graph \"{}\"", state_->name);
  return *state_->owner;
}

void Value::fail_as_null() { fail(ErrorKind::InvalidArgument, "a Value is null"); }

Name::Name(const Value& value) : text(value.node().name.text()) {
  const Node& node = value.node();
  if (node.kind != OpKind::Input && node.kind != OpKind::Parameter) {
    fail(ErrorKind::InvalidArgument, "the result of {} is not an input or a parameter", describe_node(node));
  }
}

Graph::Graph(std::string name) : state_(std::make_shared<GraphState>()) {
  state_->owner = this;
  state_->name = std::move(name);
}

Graph::Graph(const Graph& other) : state_(std::make_shared<GraphState>(state_of(other))) { state_->owner = this; }

Graph::Graph(Graph&& other) noexcept : state_(std::move(other.state_)) {
  if (state_) state_->owner = this;
}

Graph& Graph::operator=(Graph other) noexcept {
  std::swap(state_, other.state_);
  if (state_) state_->owner = this;
  return *this;
}

Graph::~Graph() {
  if (!state_) return;
  state_->owner = nullptr;
  state_->frames.clear();  // these two may hold Values, which hold the state
  state_->annotations.clear();
}

GraphState& Graph::state() const {
  require(bool(state_), "the Graph has been moved from");
  return *state_;
}

Value Graph::constant(Tensor value) {
  require(bool(value), "constant: the tensor is null");
  if (value.device() != Device::Cpu) value = value.to(Device::Cpu);
  if (value.element_count() == 1) return full(value.shape(), element(value, 0), value.dtype());
  const TensorType type = value.type();
  return append_first(
      *this, {OpKind::Constant, {}, {type}, {}, make_attributes(ConstantAttributes{std::move(value).frozen()})});
}

Value Graph::full(const Shape& shape, Scalar value, DType dtype) {
  if (!fits(value, dtype)) {
    fail(ErrorKind::InvalidArgument, "{}: {} cannot hold {}", describe_node("fill", state().scope), dtype, value);
  }
  if (is_float(dtype)) {
    value = value.as<double>();
  } else if (is_signed_integer(dtype)) {
    value = value.as<int64_t>();
  } else {
    value = value.as<uint64_t>();
  }
  return append_first(*this, {OpKind::Fill, {}, {{shape, dtype}}, {}, make_attributes(FillAttributes{value})});
}

Value Graph::iota(const Shape& shape, int64_t axis, DType dtype) {
  require(axis >= -shape.rank() && axis < shape.rank(), "iota: shape {} has no axis {}", shape, axis);
  require(fits(std::max<int64_t>(shape[axis] - 1, 0), dtype), "iota: {} cannot count to {}", dtype, shape[axis] - 1);
  const AxisAttributes along{axis < 0 ? axis + shape.rank() : axis};
  return append_first(*this, {OpKind::Iota, {}, {{shape, dtype}}, {}, make_attributes(along)});
}

void Frame::set_outputs(std::vector<Graph::Output> named) {
  outputs = std::move(named);
  output_index.clear();
  for (size_t index = 0; index < outputs.size(); ++index) output_index[outputs[index].name] = index;
}

void Graph::set_outputs(const Values& values) {
  std::vector<Output> named;
  for (const ValueId id : ids_of(values, *this)) named.push_back({fmt::format("output{}", named.size()), id});
  state().frames.back().set_outputs(std::move(named));
}

void Graph::add_output(const std::string& name, const Value& value) {
  require(!name.empty(), "an output needs a name");
  const ValueId id = ids_of({value}, *this)[0];
  Frame& frame = state().frames.back();
  require(frame.output_index.emplace(name, frame.outputs.size()).second, "two outputs are called \"{}\"", name);
  frame.outputs.push_back({name, id});
}

void Graph::update(const Value& param, const Value& given) {
  const Value value = meet(given, param.dtype(), "update");
  const std::vector<ValueId> ids = ids_of({param, value}, *this);
  if (param.node().kind != OpKind::Parameter) {
    fail(ErrorKind::InvalidArgument, "update: {} is not a parameter", describe_node(param.node()));
  }
  const std::string& name = param.node().name;
  require(value.type() == param.type(), "update: parameter \"{}\" is {}, but its new value is {}", name, param.type(),
          value.type());
  require(state().updated.insert(ids[0]).second, "parameter \"{}\" is updated twice", name);
  state().updates.push_back({ids[0], ids[1]});
}

void Graph::label(const std::string& name, const Value& value) {
  std::vector<NamedValues>& labels = state().labels;
  if (labels.empty()) labels.emplace_back();
  labels.back().set(name, ids_of({value}, *this)[0]);
}

std::optional<ValueId> find_label(const Graph& graph, std::string_view name) {
  const std::vector<NamedValues>& labels = state_of(graph).labels;
  for (auto table = labels.rbegin(); table != labels.rend(); ++table) {
    if (const std::optional<ValueId> found = table->find(name)) return found;
  }
  return std::nullopt;
}

const std::string& Graph::name() const { return state().name; }
const Nodes& Graph::nodes() const { return state().nodes; }
const std::vector<Graph::Input>& Graph::inputs() const { return state().inputs; }
const std::vector<Graph::Param>& Graph::params() const { return state().params; }
const std::vector<Graph::Output>& Graph::outputs() const { return state().frames.back().outputs; }
const std::vector<Graph::Update>& Graph::updates() const { return state().updates; }

Value Graph::value(ValueId id) const {
  Value value;
  value.node_ = id.node < nodes().size() ? &nodes()[id.node] : nullptr;
  if (!value.node_ || id.result >= value.node_->results.size())
    fail(ErrorKind::InvalidArgument, "graph \"{}\" has no result {} of node {}", name(), id.result, id.node);
  value.state_ = state_;
  value.id_ = id;
  return value;
}

Value Graph::find(std::string_view name) const {
  if (const Input* input = find_input(*this, name)) return value(input->id);
  if (const Param* param = find_param(*this, name)) return value(param->id);
  const auto& output_index = state().frames.back().output_index;
  if (const auto found = output_index.find(name); found != output_index.end())
    return value(outputs()[found->second].id);
  const std::optional<ValueId> label = find_label(*this, name);
  return label ? value(*label) : Value();
}

NameScope::NameScope(Graph& graph, SharedText name)
    : state_(state_of(graph)), outer_(std::exchange(state_.scope, std::move(name))) {}

NameScope::~NameScope() { state_.scope = std::move(outer_); }

}  // namespace cotan
