// The three spellings.
//
//   scan         Scan (carries..., xs...)                 with a Range for xs, if it has none
//   while_loop   Loop (max_steps, carry 0, carries...)    Loop does not give its last condition, so that is carried too
//   cond         If (predicate)
#include "formats/onnx/export/control.h"

#include "ops/bodies.h"

namespace cotan::onnx {
namespace {

using Many = std::vector<Sampled>;

/// A new value in each sample's graph that stands for an input of a subgraph.
Sampled argument(const Sampled& beside, const std::function<TensorType(size_t sample)>& type) {
  Sampled value;
  for (const Value& each : beside)
    value.push_back(append(each.graph(), {OpKind::Input, {}, {type(value.size())}, "argument"})[0]);
  return value;
}

Sampled scalar_argument(const Sampled& beside, DType dtype) {
  return argument(beside, [&](size_t) { return TensorType{{}, dtype}; });
}

Body body_of(const Value& value, size_t which) { return bodies_of(value.node())[which]; }

Many apply_body(const ControlExport& op, size_t which, const Many& inputs) {
  Many results(op.value[0].node().results.size());
  for (size_t sample = 0; sample < op.value.size(); ++sample) {
    Values arguments;
    for (const Sampled& input : inputs) arguments.push_back(input[sample]);
    const Values outputs = inline_graph(*body_of(op.value[sample], which), op.value[sample].graph(), arguments);
    for (size_t i = 0; i < results.size(); ++i) results[i].push_back(outputs[i]);
  }
  return results;
}

Strings add_node(const ControlExport& op, const char* op_type, Strings inputs, AttributeList attributes) {
  op.out.add(op_type, std::move(inputs), std::move(attributes), op.value[0].node().results.size());
  return op.out.graph().nodes.back().outputs;
}

Attribute graph_attribute(std::string name, GraphDef graph) {
  Attribute attribute{.name = std::move(name), .type = Attribute::Type::Graph};
  attribute.graphs.push_back(std::move(graph));
  return attribute;
}

Strings write_if(const ControlExport& op) {
  const Many operands = part_of(op.operand_values, 1);
  AttributeList branches;
  for (const char* name : {"then_branch", "else_branch"})
    branches.push_back(graph_attribute(name, op.write_body({}, apply_body(op, branches.size(), operands))));
  return add_node(op, "If", {op.operands[0]}, std::move(branches));
}

const LoopAttributes& loop_of(const Value& value) { return attributes<LoopAttributes>(value.node()); }

std::string write_length(const ControlExport& op) {
  Series lengths;
  for (const Value& each : op.value) lengths.push_back(*loop_of(each).length);
  return op.sizes.integer(lengths);
}

Strings write_loop(const ControlExport& op) {
  const LoopAttributes& loop = loop_of(op.value[0]);
  require_alike(op.value, [&](const Value& each) {
    const auto outline = [](const LoopAttributes& of) {
      return std::tuple(of.carries, of.xs, of.reverse, of.length.has_value());
    };
    return outline(loop_of(each)) == outline(loop);
  });
  Many inputs = op.operand_values;
  for (size_t i = 0; i < loop.first_invariant(); ++i) {
    inputs[i] = argument(op.value, [&](size_t sample) {
      const Graph& body = *body_of(op.value[sample], 0);
      return body.type(body.inputs()[i].id);
    });
  }
  Many results = apply_body(op, 0, inputs);
  inputs.resize(loop.first_invariant());
  Strings operands = part_of(op.operands, 0, inputs.size());

  if (op.value[0].node().kind == OpKind::While) {
    inputs.insert(inputs.begin(), {scalar_argument(op.value, DType::I64), scalar_argument(op.value, DType::Bool)});
    results.insert(results.begin(), Sampled(results[0]));
    operands.insert(operands.begin(), {loop.length ? write_length(op) : "", op.operands[0]});
    return add_node(op, "Loop", operands, {graph_attribute("body", op.write_body(inputs, results))});
  }
  if (loop.xs == 0) {
    inputs.push_back(scalar_argument(op.value, DType::I64));
    operands.push_back(
        op.out.add("Range", {op.out.scalar(0, DType::I64), write_length(op), op.out.scalar(1, DType::I64)}));
  }
  op.out.need_opset(9, "Scan");
  const size_t xs = inputs.size() - loop.carries, ys = results.size() - loop.carries;
  AttributeList attributes = {graph_attribute("body", op.write_body(inputs, results)),
                              integer_attribute("num_scan_inputs", static_cast<int64_t>(xs))};
  if (loop.reverse) attributes.push_back(list_attribute("scan_input_directions", Ints(xs, 1)));
  if (loop.reverse && ys > 0) attributes.push_back(list_attribute("scan_output_directions", Ints(ys, 1)));
  return add_node(op, "Scan", operands, std::move(attributes));
}

}  // namespace

Strings write_control(const ControlExport& op) {
  const Node& node = op.value[0].node();
  require_alike(op.value, [&](const Value& each) { return each.node().results.size() == node.results.size(); });
  return node.kind == OpKind::Cond ? write_if(op) : write_loop(op);
}

ValueInfo declaration_of(std::string name, const Sampled& value) {
  const Shapes shapes = shapes_of(value);
  Dims dims;
  for (int64_t axis = 0; axis < value[0].rank(); ++axis)
    dims.push_back(is_constant(series_of(shapes, axis)) ? Dim(shapes[0][axis]) : Dim(""));
  return {.name = std::move(name),
          .kind = ValueInfo::Kind::Tensor,
          .type = to_element_type(value[0].dtype()),
          .shape = dims};
}

}  // namespace cotan::onnx
