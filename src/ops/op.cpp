// The op table, and adding, checking and evaluating a node through its row.
#include "ir/bare.h"
#include "ir/graph_state.h"
#include "ir/host_memory.h"
#include "ops/bare_operands.h"
#include "ops/family.h"
#include "ops/loops.h"

namespace cotan {

Check::Check(std::string_view op, const Value& operand) : op_(op) {
  (*this)(bool(operand), "an operand is a null Value");
  node_name_ = state_of(operand.graph()).scope;
}

Check::Check(const Node& node) : op_(op_of(node).name), node_name_(node.name) {}

void Check::raise(fmt::string_view format, fmt::format_args arguments) const {
  fail(ErrorKind::InvalidArgument, "{}: {}", describe_node(op_, node_name_), fmt::vformat(format, arguments));
}

int64_t Check::axis(int64_t axis, int rank) const {
  (*this)(axis >= -rank && axis < rank, "axis {} is out of range for rank {}", axis, rank);
  return axis < 0 ? axis + rank : axis;
}

Ints Check::axes(const Ints& axes, int rank) const {
  Ints sorted;
  for (const int64_t given : axes) sorted.push_back(axis(given, rank));
  std::sort(sorted.begin(), sorted.end());
  (*this)(std::adjacent_find(sorted.begin(), sorted.end()) == sorted.end(), "an axis repeats in {}", axes);
  return sorted;
}

void Check::is_float(const TensorType& type) const {
  (*this)(cotan::is_float(type.dtype), "needs floats, but was given {}", type);
}

void Check::has_type(const TensorType& type, const TensorType& expected, std::string_view role) const {
  (*this)(type == expected, "{} must be {}, but is {}", role, expected, type);
}

std::span<const Op> op_table() {
  // Never destroyed, since other threads may still compile while the process exits.
  static const Ops& table = *new Ops([] {
    Ops rows(static_cast<size_t>(OpKind::BackendOp) + 1);
    for (const auto family : {activation_ops,   attention_ops,   binary_ops,        cached_attention_ops,
                              channel_norm_ops, convolution_ops, factorization_ops, fourier_ops,
                              indexing_ops,     integer_ops,     joining_ops,       linear_cross_entropy_ops,
                              loop_ops,         marker_ops,      matmul_ops,        pooling_ops,
                              quantized_ops,    random_ops,      recurrent_ops,     reduction_ops,
                              rotary_ops,       row_norm_ops,    sampling_ops,      softmax_ops,
                              solving_ops,      source_ops,      suppression_ops,   tree_ops,
                              unary_ops,        view_ops}) {
      for (const Op& op : family()) rows[static_cast<size_t>(op.kind)] = op;
    }
    return rows;
  }());
  return table;
}

const Op& op_of(OpKind kind) { return op_table()[static_cast<size_t>(kind)]; }

std::string to_string(OpKind kind) { return std::string(op_of(kind).name); }

Types operand_types(const Graph& graph, const Node& node) {
  Types types;
  types.reserve(node.operands.size());
  for (const ValueId operand : node.operands) types.push_back(graph.type(operand));
  return types;
}

Value emit(OpKind kind, const Values& operands, AttributesPtr attributes, const Types& stated) {
  const Op& op = op_of(kind);
  require(!operands.empty(), "{}: has no operand", op.name);
  const Check check(op.name, operands[0]);
  Graph& graph = operands[0].graph();
  for (const Value& operand : operands) {
    check(bool(operand), "an operand is a null Value");
    check(&operand.graph() == &graph, "its operands belong to different graphs");
  }
  const auto add_node = [&](const Values& typed) {
    Node node{kind, as_operands(typed, graph), stated, {}, std::move(attributes)};
    node.results = op.infer(node, operand_types(graph, node), check);
    return append_first(graph, std::move(node));
  };
  if (!has_bare_values(graph) || std::ranges::none_of(operands, find_bare)) return add_node(operands);
  return gives_bare(kind, operands) ? mark_result(add_node(operands), operands)
                                    : add_node(with_types_taken(kind, operands));
}

Values emit_all(OpKind kind, const Values& operands, AttributesPtr attributes, const Types& stated) {
  const Value first = emit(kind, operands, std::move(attributes), stated);
  return results_at(first.graph(), first.id().node);
}

Tensors evaluate(const Node& node, const Tensors& operands) {
  if (has_bodies(node)) return evaluate_bodies(node, operands);
  const Op& op = op_of(node);
  if (op.evaluate || op.evaluate_all) {
    // It works in vectors of doubles, which the count of the host's memory does not see.
    const size_t bytes = node.results[0].shape.element_count() * sizeof(double);
    const bool shares_data = node.kind == OpKind::Constant || node.kind == OpKind::Reshape;
    if (!shares_data && !has_room_for(bytes)) fail_for_memory(describe_node(node), bytes);
    return op.evaluate ? Tensors{op.evaluate(node, operands)} : op.evaluate_all(node, operands);
  }
  if (!op.is_composite()) fail(ErrorKind::Internal, "{}: has no plain evaluation", describe_node(node));
  Types types;
  for (const Tensor& operand : operands) types.push_back(operand.type());
  return interpret(decomposition_of(node, types), operands, {});
}

Tensors interpret(const Graph& graph, std::span<const Tensor> inputs, std::span<const Tensor> params,
                  const std::function<void(size_t)>& after_node) {
  ValueMap<Tensor> values(graph);
  ValueMap<int> uses = count_uses(graph);
  for (size_t i = 0; i < inputs.size(); ++i) values[graph.inputs()[i].id] = inputs[i];
  for (size_t i = 0; i < params.size(); ++i) values[graph.params()[i].id] = params[i];

  const std::vector<bool> live = live_nodes(graph);
  for (uint32_t index = 0; index < live.size(); ++index) {
    const Node& node = graph.nodes()[index];
    if (!live[index] || node.kind == OpKind::Input || node.kind == OpKind::Parameter) continue;
    Tensors operands;
    for (const ValueId operand : node.operands) {
      operands.push_back(values[operand]);
      if (--uses[operand] == 0) values[operand] = {};
    }
    uint32_t result = 0;
    for (Tensor& tensor : evaluate(node, operands)) values[{index, result++}] = std::move(tensor);
    if (after_node) after_node(index);
  }

  Tensors results;
  for (const auto& output : graph.outputs()) results.push_back(values[output.id]);
  for (const auto& update : graph.updates()) results.push_back(values[update.value]);
  return results;
}

void verify(const Graph& graph) {
  uint32_t index = 0;
  for (const Node& node : graph.nodes()) {
    const Check check(node);
    for (const ValueId operand : node.operands) {
      check(operand.node < index && operand.result < graph.nodes()[operand.node].results.size(),
            "an operand is not the result of an earlier node");
    }
    const Types inferred = op_of(node).infer(node, operand_types(graph, node), check);
    check(inferred.size() == node.results.size(), "must have {} results", inferred.size());
    for (size_t i = 0; i < inferred.size(); ++i) check.has_type(node.results[i], inferred[i], "its result");
    for (const Body& body : bodies_of(node)) verify(*body);
    ++index;
  }
  for (const auto& update : graph.updates()) {
    Check(graph.nodes()[update.param.node]).has_type(graph.type(update.value), graph.type(update.param), "its update");
  }
}

double count_flops(const Graph& graph) {
  const std::vector<bool> live = live_nodes(graph);
  double total = 0;
  for (size_t index = 0; index < live.size(); ++index) {
    const Node& node = graph.nodes()[index];
    if (live[index] && op_of(node).flops) total += op_of(node).flops(node, operand_types(graph, node));
  }
  return total;
}

}  // namespace cotan
