// Rewriting a graph's types as a precision policy says.
#include "ops/rewrite.h"
#include "transforms/passes.h"

namespace cotan {
namespace {

DType widest(DType dtype) { return is_float(dtype) ? DType::F64 : dtype; }

Graph widen_to_f64(const Graph& graph) {
  Graph wide(graph.name());
  Rewriter rewriter(graph, wide);
  for (const auto& input : graph.inputs()) {
    const auto& [shape, dtype] = graph.type(input.id);
    rewriter[input.id] = wide.input(input.name, shape, widest(dtype), input);
  }
  for (const auto& param : graph.params()) {
    const auto& [shape, dtype] = graph.type(param.id);
    rewriter[param.id] = wide.param(param.name, shape, widest(dtype), param);
    if (param.value) wide.bind(param.name, param.value.cast(widest(dtype)));
  }
  rewriter.run([](const Application& op, size_t) {
    if (const auto* constant = find_attributes<ConstantAttributes>(op.node)) {
      return Values{op.graph.constant(constant->value.cast(widest(op.type().dtype)))};
    }
    Node node = op.node;
    for (TensorType& type : node.results) type.dtype = widest(type.dtype);
    return copy_node({op.graph, node, op.operands});
  });
  rewriter.finish();
  return wide;
}

}  // namespace

Graph apply_policy(const Graph& graph, PrecisionPolicy policy) {
  if (policy == PrecisionPolicy::F64) return widen_to_f64(graph);
  if (policy == PrecisionPolicy::AlwaysF32 || policy == PrecisionPolicy::Tf32) return graph;
  fail(ErrorKind::Unsupported, "the precision \"{}\" is not supported", to_string(policy));
}

}  // namespace cotan
