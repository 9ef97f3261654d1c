// Turns parameters and random bits into inputs or constants, and runs the rewrites.
#include "backends/coreml/conversion.h"

#include <numeric>
#include <set>

#include "backends/coreml/rewrites.h"
#include "compiler/hoisting.h"
#include "compiler/rewrites.h"
#include "cotan/transforms.h"
#include "ir/graph_state.h"
#include "ops/building.h"
#include "ops/reductions.h"
#include "transforms/passes.h"

namespace cotan::coreml {
namespace {

bool is_empty(const Value& value) { return value.shape().element_count() == 0; }

/// Core ML has no empty tensors. Those that no node reads any more are dropped later.
Values without_empty_operands(const Application& op) {
  if (op.node.kind == OpKind::Concat || std::ranges::none_of(op.operands, is_empty)) return {};
  const auto& [shape, dtype] = op.type();
  if (op.node.kind == OpKind::Scatter) return {op[0]};
  if (op.node.kind == OpKind::Pad) return {op.graph.full(shape, op.attributes<PadAttributes>().value, dtype)};
  const bool reduces = op_of(op.node).op_class == OpClass::Reduction;
  return {op.graph.full(shape, reduces ? reduction_identity(op.node.kind, dtype) : 0, dtype)};
}

Graph without_empty_tensors(const Graph& graph) {
  return simplify(rewrite(graph, [](const Application& op, size_t) { return without_empty_operands(op); }));
}

/// The graph without parameters or updates. Its inputs and outputs are named by their slots, and bf16 parameters
/// become f32.
Graph as_function(const Graph& graph, const Tensors& weights) {
  Graph function(graph.name());
  Rewriter rewriter(graph, function);
  const auto declare = [&](ValueId id) {
    const auto& [shape, dtype] = graph.type(id);
    return function.input(std::to_string(function.inputs().size()), shape, dtype == DType::BF16 ? DType::F32 : dtype);
  };
  for (const Graph::Input& input : graph.inputs()) rewriter[input.id] = declare(input.id);
  for (size_t i = 0; i < weights.size(); ++i) {
    const Value input = declare(graph.params()[i].id);
    const NameScope scope(function, graph.params()[i].name);
    rewriter[graph.params()[i].id] = weights[i] ? function.constant(weights[i].cast(input.dtype())) : input;
  }
  rewriter.run(
      [](const Application& op, size_t) { return op.node.kind == OpKind::Barrier ? Values{op[0]} : Values(); });

  Values results = rewriter.outputs();
  for (const Graph::Update& update : graph.updates()) results.push_back(rewriter[update.value]);
  for (size_t slot = 0; slot < results.size(); ++slot) {
    if (!is_empty(results[slot])) function.add_output(std::to_string(slot), results[slot]);
  }
  return function;
}

/// A package's weights are constants, so the folds' assumptions are checked here, once.
Graph fold_safe_scales(const Graph& graph) {
  const Graph folded = fold_channel_scales(graph);
  const size_t count = graph.outputs().size();
  if (folded.outputs().size() == count) return graph;
  std::vector<size_t> assumptions(folded.outputs().size() - count);
  std::iota(assumptions.begin(), assumptions.end(), count);
  if (!std::ranges::all_of(interpret(select_outputs(folded, assumptions), {}, {}), is_all_true)) return graph;
  Graph result = folded;
  Frame& frame = state_of(result).frames.back();
  frame.set_outputs({frame.outputs.begin(), frame.outputs.begin() + count});
  return result;
}

/// Computes what depends on weights alone and is no larger than they are, such as their f16 form. A transposed weight
/// is left to its matmul, since a gradient graph would otherwise store it twice.
Graph fold_weights(const Graph& graph) {
  return rewrite(graph, [](const Application& op, size_t) -> Values {
    if (op.node.results.size() > 1 || op.node.kind == OpKind::Transpose) return {};
    int64_t largest = 0;
    for (const Value& operand : op.operands) {
      const bool is_spread = operand.node().kind == OpKind::Broadcast;
      const Value stored = is_spread ? op.graph.value(operand.node().operands[0]) : operand;
      if (!is_stored(stored)) return {};
      if (stored.node().kind == OpKind::Constant) largest = std::max(largest, stored.shape().element_count());
    }
    if (op.operands.empty() || op.type().shape.element_count() > largest) return {};
    Tensors operands;
    for (const Value& operand : op.operands) operands.push_back(known_value(operand));
    return {op.graph.constant(evaluate(op.node, operands)[0].frozen())};
  });
}

/// Makes each `RandomBits` a further input, and an output of `randomness`.
Graph feed_random_bits(const Graph& graph, Graph& randomness) {
  Graph host = graph;
  Values bits;
  Graph fed = rewrite(graph, [&](const Application& op, size_t index) -> Values {
    if (op.node.kind != OpKind::RandomBits) return {};
    bits.push_back(host.value({static_cast<uint32_t>(index), 0}));
    return {op.graph.input(std::to_string(op.graph.inputs().size()), op.type().shape, DType::U32)};
  });
  if (!bits.empty()) {
    host.set_outputs(bits);
    randomness = remove_dead_nodes(host);
  }
  return fed;
}

Feature input_feature(const Graph& graph, size_t slot) {
  const size_t inputs = graph.inputs().size(), params = graph.params().size();
  if (slot < inputs) return {graph.inputs()[slot].name, slot, graph.inputs()[slot].fill};
  if (slot < inputs + params) return {graph.params()[slot - inputs].name, slot};
  return {fmt::format("random_bits{}", slot - inputs - params), slot};
}

Feature output_feature(const Graph& graph, const std::string& name) {
  const size_t outputs = graph.outputs().size();
  if (name == "overflow") return {name, outputs + graph.updates().size()};
  const size_t slot = std::stoul(name);
  if (slot < outputs) return {graph.outputs()[slot].name, slot};
  return {"new." + graph.nodes()[graph.updates()[slot - outputs].param.node].name.text(), slot};
}

}  // namespace

std::vector<bool> trained_params(const Graph& graph) {
  std::set<std::string> names;
  for (const Graph::Update& update : graph.updates()) names.insert(graph.nodes()[update.param.node].name);
  for (const auto& [name, id] : graph.outputs()) {  // "grad.NAME", or "grad2.NAME" and on
    const size_t dot = name.find_first_not_of("0123456789", 4);
    if (name.starts_with("grad") && dot != std::string::npos && name[dot] == '.') names.insert(name.substr(dot + 1));
  }
  std::vector<bool> is_trained;
  for (const Graph::Param& param : graph.params()) is_trained.push_back(names.contains(param.name));
  return is_trained;
}

Conversion convert(const Graph& lowered, const Tensors& weights) {
  Conversion conversion;
  Graph graph = fold_weights(fold_safe_scales(without_empty_tensors(as_function(lowered, weights))));
  graph = without_empty_tensors(expand_windows(expand_layers(graph)));
  Narrowed narrow = narrow_types(feed_random_bits(graph, conversion.randomness));
  conversion.checked = std::move(narrow.checked);
  graph = simplify(fit_ranks(simplify(expand_primitives(narrow.graph))));

  conversion.function = Graph(lowered.name());
  Rewriter rewriter(graph, conversion.function);
  const std::vector<bool> live = live_nodes(graph);
  for (const Graph::Input& input : graph.inputs()) {
    if (!live[input.id.node]) continue;
    rewriter[input.id] = conversion.function.input(input.name, graph.type(input.id).shape, graph.type(input.id).dtype);
    conversion.inputs.push_back(input_feature(lowered, std::stoul(input.name)));
  }
  rewriter.run();
  rewriter.finish();
  for (const Graph::Output& output : graph.outputs())
    conversion.outputs.push_back(output_feature(lowered, output.name));
  return conversion;
}

}  // namespace cotan::coreml
