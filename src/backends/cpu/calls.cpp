// The table of lowerings, and the plain way of running a node that has none.
#include "backends/cpu/calls.h"

#include <cstring>

#include "backends/cpu/all_reduce.h"
#include "backends/cpu/fused/strips.h"
#include "backends/cpu/lowerings/beyond_f32.h"
#include "backends/cpu/lowerings/channel_norms.h"
#include "backends/cpu/lowerings/families.h"
#include "backends/cpu/lowerings/fourier.h"
#include "backends/cpu/lowerings/linear_algebra.h"
#include "backends/cpu/lowerings/linear_cross_entropy.h"
#include "backends/cpu/lowerings/recurrent.h"
#include "backends/cpu/lowerings/suppression.h"
#include "compiler/unpacking.h"

namespace cotan::cpu {
namespace {

bool has_half(const Types& types) { return std::ranges::any_of(types, is_half, &TensorType::dtype); }

bool has_elements(const TensorType& type) { return type.shape.element_count() > 0; }
bool suits_kernels(const TensorType& type) { return type.dtype != DType::F64 && has_elements(type); }

Types widened(Types types) {
  for (TensorType& type : types)
    if (is_half(type.dtype)) type.dtype = DType::F32;
  return types;
}

Node widened(Node node) {
  node.results = widened(node.results);
  return node;
}

bool takes(const Lowering& lowering, const Node& node, const Types& operands) {
  const auto suits = lowering.takes_f64 ? has_elements : suits_kernels;
  if (!std::ranges::all_of(operands, suits) || !std::ranges::all_of(node.results, suits)) return false;
  if (!lowering.accepts) return true;
  return has_half(node.results) ? lowering.accepts(widened(node), widened(operands))
                                : lowering.accepts(node, widened(operands));
}

/// A lowering's errors do not know their node.
Routine naming_errors(Routine routine, const Node& node) {
  routine.run = [run = std::move(routine.run), description = describe_node(node)](const Invocation& call) {
    try {
      run(call);
    } catch (const Error& error) {
      fail(error.kind(), "{}: {}", description, error.what());
    }
  };
  return routine;
}

Routine lower_plainly(const Node& node, Types types) {
  const auto run = [node, types = std::move(types)](const Invocation& call) {
    Tensors operands;
    for (size_t index = 0; index < types.size(); ++index) {
      const auto& [shape, dtype] = types[index];
      operands.push_back(shape.element_count() > 0 ? Tensor::wrap(call.operands[index], types[index])
                                                   : Tensor::empty(shape, dtype));
    }
    const Tensors results = evaluate(node, operands);
    for (size_t index = 0; index < results.size(); ++index)
      if (results[index].element_count() > 0)
        std::memcpy(call.results[index], results[index].raw(), results[index].byte_count());
  };
  return {to_string(node.kind) + " (plain)", 0, run};
}

}  // namespace

Values emit_step(std::string identity, Lowering lowering, const Values& operands, const Types& results) {
  Graph& graph = operands.at(0).graph();
  StepAttributes step{std::move(identity), lowering.unpack};
  step.code = std::move(lowering);
  return append(graph, {.kind = OpKind::BackendOp,
                        .operands = as_operands(operands, graph),
                        .results = results,
                        .attributes = make_attributes(std::move(step))});
}

const std::vector<Lowering>& lowerings_for(OpKind kind) {
  static const auto& table = *[] {
    auto* by_kind = new std::array<std::vector<Lowering>, static_cast<size_t>(OpKind::BackendOp) + 1>;
    for (const std::vector<Lowering>& family :
         {all_reduce_lowerings(), indexing_lowerings(), product_lowerings(), window_lowerings(), row_lowerings(),
          channel_norm_lowerings(), attention_lowerings(), generation_lowerings(), integer_lowerings(),
          quantized_weight_lowerings(), linear_cross_entropy_lowerings(), recurrent_lowerings(),
          suppression_lowerings(), fourier_lowerings(), linear_algebra_lowerings(), tree_lowerings(),
          lowerings_beyond_f32()})
      for (const Lowering& lowering : family) (*by_kind)[static_cast<size_t>(lowering.kind)].push_back(lowering);
    return by_kind;
  }();
  return table[static_cast<size_t>(kind)];
}

const Lowering* find_lowering(const Graph& graph, const Node& node) {
  if (const auto* step = find_attributes<StepAttributes>(node)) return std::any_cast<Lowering>(&step->code);
  for (const Lowering& lowering : lowerings_for(node.kind))
    if (takes(lowering, node, operand_types(graph, node))) return &lowering;
  return nullptr;
}

const Lowering* find_direct_lowering(const Graph& graph, const Node& node) {
  const Lowering* lowering = find_lowering(graph, node);
  if (!lowering || node.kind == OpKind::BackendOp) return lowering;
  for (size_t index = 0; index < node.operands.size(); ++index)
    if (is_half(graph.type(node.operands[index]).dtype) && !(lowering->narrow_operands >> index & 1)) return nullptr;
  for (size_t index = 0; index < node.results.size(); ++index)
    if (is_half(node.results[index].dtype) && !writes_narrow(*lowering, index)) return nullptr;
  return lowering;
}

Routine lower_call(const Graph& graph, const Site& site) {
  if (const Lowering* lowering = find_direct_lowering(graph, site.node))
    return naming_errors(lowering->lower(site), site.node);
  return lower_plainly(site.node, operand_types(graph, site.node));
}

}  // namespace cotan::cpu
