// The arguments that a generating loop gives a decoder, and the values that follow from them without any token.
#include "transforms/decoder/probe.h"

#include "ir/graph_state.h"
#include "ir/stowage.h"
#include "ops/building.h"

namespace cotan::decoder {
namespace {

Value argument_for(Graph& graph, const InputSpec& input, const Sizes& sizes) {
  const Shape single = Ints(input.shape.size(), 1);
  switch (role_of(input)) {
    case Role::Tokens: return graph.find(kTokens);
    case Role::Past:
      return graph.input(input.name, {sizes.rows, input.shape[1], sizes.past, input.shape[3]}, input.dtype);
    case Role::Mask: return graph.full({sizes.rows, sizes.past + sizes.tokens}, 1, input.dtype);
    case Role::Positions: {
      const Shape shape = input.shape.size() == 1 ? Shape{sizes.tokens} : Shape{sizes.rows, sizes.tokens};
      return sizes.tokens > 1 ? graph.input(input.name, shape, input.dtype)
                              : graph.full(shape, sizes.past, input.dtype);
    }
    case Role::UsesPast: return graph.full(single, sizes.past > 0, input.dtype);
    case Role::KeptLogits: return graph.full(single, sizes.tokens, input.dtype);
    case Role::Encoded:
      if (std::ranges::none_of(input.shape, &Dim::is_dynamic)) return graph.input(input.name, input.shape, input.dtype);
      break;
    case Role::Unknown: break;
  }
  refuse("nothing says what to give its input \"{}\", {}{}", input.name, input.dtype, input.shape);
}

}  // namespace

Role role_of(std::string_view name, int rank, DType dtype) {
  if (name.starts_with("encoder_") || name.find(".encoder.") != std::string_view::npos) return Role::Encoded;
  if (name == "attention_mask") return rank == 2 ? Role::Mask : Role::Unknown;
  if (is_float(dtype)) return rank == 4 ? Role::Past : Role::Unknown;
  if (name == kTokens && rank == 2) return Role::Tokens;
  if ((name == "position_ids" && rank == 2) || (name == "cache_position" && rank == 1)) return Role::Positions;
  if (name == "use_cache_branch") return Role::UsesPast;
  return name == "num_logits_to_keep" || name == "logits_to_keep" ? Role::KeptLogits : Role::Unknown;
}

Role role_of(const InputSpec& input) { return role_of(input.name, static_cast<int>(input.shape.size()), input.dtype); }

Role role_of(const Node& node) {
  const auto& [shape, dtype] = node.results[0];
  return node.kind == OpKind::Input ? role_of(node.name, shape.rank(), dtype) : Role::Unknown;
}

Graph build_probe(const Model& model, const Sizes& sizes) {
  const auto tokens = std::ranges::find(model.inputs, kTokens, &InputSpec::name);
  if (tokens == model.inputs.end()) refuse("it has no input \"{}\"", kTokens);
  Graph graph("decoder");
  graph.input(kTokens, {sizes.rows, sizes.tokens}, tokens->dtype);
  graph.input(kLength, {}, DType::I64);
  std::map<std::string, Value> arguments;
  for (const InputSpec& input : model.inputs) {
    if (!input.is_optional || role_of(input) != Role::Unknown)
      arguments[input.name] = argument_for(graph, input, sizes);
  }
  const size_t given = graph.inputs().size();
  model.call(graph, arguments);
  if (graph.inputs().size() > given) refuse("its input \"{}\" was not given", graph.inputs()[given].name);
  Frame& frame = state_of(graph).frames[0];
  frame.set_outputs(frame.returned);
  return graph;
}

void keep_logits(Graph& graph) {
  const std::vector<Graph::Output>& outputs = graph.outputs();
  const auto logits =
      outputs.size() == 1 ? outputs.begin() : std::ranges::find(outputs, "logits", &Graph::Output::name);
  if (logits == outputs.end()) refuse("it has no output \"logits\"");
  if (!is_float(graph.type(logits->id).dtype) || logits->name.find("hidden") != std::string::npos)
    refuse("its output \"{}\" is no logits", logits->name);
  state_of(graph).frames[0].set_outputs({*logits});
}

std::vector<bool> nodes_behind(const Graph& graph, std::initializer_list<Role> roles) {
  std::vector<bool> depends;
  for (const Node& node : graph.nodes()) {
    depends.push_back(std::ranges::count(roles, role_of(node)) > 0 ||
                      std::ranges::any_of(node.operands, [&](ValueId id) { return bool(depends[id.node]); }));
  }
  return depends;
}

const Tensor& Evaluator::operator()(ValueId id) {
  for (std::vector<uint32_t> pending{id.node}; !pending.empty();) {
    const uint32_t index = pending.back();
    const Node& node = graph_.nodes()[index];
    for (const ValueId operand : node.operands) {
      if (results_[operand.node].empty()) pending.push_back(operand.node);
    }
    if (pending.back() != index) continue;
    if (results_[index].empty()) results_[index] = compute(node);
    pending.pop_back();
  }
  return results_[id.node][id.result];
}

Tensors Evaluator::compute(const Node& node) const {
  const auto& [shape, dtype] = node.results[0];
  if (node.kind == OpKind::Parameter) {
    const Tensor& value = find_param(graph_, node.name)->value;
    if (!value) refuse("its parameter \"{}\" has no value", node.name);
    return {Stowage::lease(value.to(Device::Cpu))};
  }
  if (node.kind == OpKind::Input) {
    if (node.name == kLength) return {Tensor::full({}, length_, dtype)};
    if (role_of(node) != Role::Positions) refuse("a mask or a bias of its attention depends on \"{}\"", node.name);
    return {Tensor(all_axes(shape.element_count()), shape).cast(dtype)};
  }
  Tensors operands;
  for (const ValueId operand : node.operands) operands.push_back(results_[operand.node][operand.result]);
  return evaluate(node, operands);
}

}  // namespace cotan::decoder
