// Batching by the ops' own rules, and the Jacobian that is a batch of gradients.
// A value is mapped exactly when it has one axis more than it had, and that axis is the first.
#include "ir/graph_state.h"
#include "ops/family.h"
#include "transforms/batching.h"
#include "transforms/differentiate.h"
#include "transforms/loops/rules.h"
#include "transforms/transformable.h"

namespace cotan {
namespace {

bool is_mapped(const Value& value, const TensorType& before) { return value.rank() > before.shape.rank(); }

Value ensure_mapped(const Value& value, const TensorType& before, int64_t size) {
  return with_batch(value, is_mapped(value, before), size);
}

Values batch_body(const Graph& body, Graph& target, const Values& arguments, int64_t size) {
  return inline_graph(body, target, arguments, batching_rule(body, size));
}

/// The rule is batched along with the operands. Those that are shared get the sum of their gradients.
Values batch_custom_gradient(const Application& op, const Types& before, int64_t size) {
  const Graph& rule = *op.attributes<CustomGradientAttributes>().rule;
  const auto batched_rule = [&](const Values& operands, const Value& result, const Value& dy) {
    Values arguments{result};
    arguments.insert(arguments.end(), operands.begin(), operands.end());
    arguments.push_back(dy);
    Values gradients = batch_body(rule, result.graph(), arguments, size);
    for (size_t i = 0; i < gradients.size(); ++i) {
      gradients[i] = sum_to(ensure_mapped(gradients[i], before[i + 1], size), operands[i].shape());
    }
    return gradients;
  };
  return {custom_gradient(ensure_mapped(op[0], before[0], size), {op.operands.begin() + 1, op.operands.end()},
                          batched_rule)};
}

/// In a model made for one sample, the new axis takes the place of that sample's. Convolutions and pools do the same,
/// so the reshapes between them cancel, and the graph is the one that a larger batch would have had.
Values batch_single_sample(const Application& op, const Mapped& mapped, int64_t size) {
  const TensorType type{op.type().shape.with(0, size), op.type().dtype};
  Values operands;
  for (size_t i = 0; i < mapped.size(); ++i) {
    operands.push_back(mapped[i] ? merge_axes(op[i], 0) : broadcast_to(op[i], type.shape));
  }
  return {split_axis(emit(op.node.kind, operands, op.node.attributes, {type}), 0, size, 1)};
}

}  // namespace

RewriteRule batching_rule(const Graph& source, int64_t size) {
  return [&source, size](const Application& op, size_t /*index*/) -> Values {
    const Types before = operand_types(source, op.node);
    Mapped mapped;
    for (size_t i = 0; i < before.size(); ++i) mapped.push_back(is_mapped(op[i], before[i]));
    if (std::find(mapped.begin(), mapped.end(), true) == mapped.end()) return {};
    if (op.node.kind == OpKind::CustomGradient) return batch_custom_gradient(op, before, size);
    if (has_bodies(op.node)) return batch_bodies(op, mapped, size);
    const Op& row = op_of(op.node);
    const Shape& shape = op.type().shape;
    if (row.op_class == OpClass::Elementwise && shape.rank() > 0 && shape[0] == 1) {
      return batch_single_sample(op, mapped, size);
    }
    Values results = row.batch ? row.batch(op, mapped, size) : Values();
    return results.empty() ? batch_body(decomposition_of(op.node, before), op.graph, op.operands, size) : results;
  };
}

Graph vmap(const Graph& graph, const Names& mapped, int64_t size) {
  require(size >= 0, "vmap: the size is {}", size);
  const Graph source = transformable(graph);  // with another axis, a spelled-out composite is harder to recognise
  std::vector<bool> is_listed(source.nodes().size());
  for (const Name& name : mapped) is_listed[find_source(source, name).id().node] = true;

  Graph target(graph.name());
  Rewriter rewriter(source, target);
  for (const auto& input : source.inputs()) {
    const auto& [shape, dtype] = source.type(input.id);
    rewriter[input.id] =
        target.input(input.name, is_listed[input.id.node] ? batched(shape, size) : shape, dtype, input);
  }
  for (const auto& param : source.params()) {
    const auto& [shape, dtype] = source.type(param.id);
    if (is_listed[param.id.node]) rewriter[param.id] = target.param(param.name, batched(shape, size), dtype, param);
  }
  rewriter.declare_sources();
  rewriter.run(batching_rule(source, size));

  for (const auto& [name, id] : source.outputs())
    target.add_output(name, ensure_mapped(rewriter[id], source.type(id), size));
  for (const auto& [param, value] : source.updates()) {
    require(is_listed[param.node] || !is_mapped(rewriter[value], source.type(value)),
            "vmap: parameter \"{}\" is not mapped, but its update is", source.nodes()[param.node].name);
    target.update(rewriter[param], broadcast_to(rewriter[value], rewriter[param].shape()));
  }
  return remove_dead_nodes(std::move(target));
}

Graph jacobian(const Graph& graph, const Names& wrt, const GradOptions& options) {
  const Graph gradient = grad_with_loss(graph, wrt, options);
  const ValueId cotangent = gradient.inputs().back().id;
  const auto& [shape, dtype] = gradient.type(cotangent);
  const int64_t rows = shape.element_count();

  Graph target(graph.name());
  Rewriter rewriter(gradient, target);
  rewriter[cotangent] = reshape_to(one_hot(target.iota({rows}, 0, DType::I32), rows, dtype), batched(shape, rows));
  rewriter.declare_sources();
  rewriter.run(batching_rule(gradient, rows));
  for (const auto& [name, id] : gradient.outputs()) {
    Value output = rewriter[id];
    if (target.outputs().size() >= graph.outputs().size()) {
      const TensorType& column = gradient.type(id);
      Ints sizes = shape.to_vector();
      sizes.insert(sizes.end(), column.shape.begin(), column.shape.end());
      output = reshape_to(ensure_mapped(output, column, rows), sizes);
    }
    target.add_output(name, output);
  }
  for (const auto& [param, value] : gradient.updates()) target.update(rewriter[param], rewriter[value]);
  return remove_dead_nodes(std::move(target));
}

}  // namespace cotan
