// The nodes that have no operands.
#include "ops/family.h"

namespace cotan {
namespace {

Types infer_source(const Node& node, const Types& operands, const Check& check) {
  check_count(operands, 0, check);
  if (const auto* constant = find_attributes<ConstantAttributes>(node)) return {constant->value.type()};
  return {stated_type(node, check)};
}

Tensor evaluate_constant(const Node& node, const Tensors& /*operands*/) {
  return attributes<ConstantAttributes>(node).value;
}

Tensor evaluate_fill(const Node& node, const Tensors& /*operands*/) {
  return Tensor::full(node.results[0].shape, attributes<FillAttributes>(node).value, node.results[0].dtype);
}

Tensor evaluate_iota(const Node& node, const Tensors& /*operands*/) {
  const TensorType& type = node.results[0];
  Ints strides(type.shape.rank());
  strides[attributes<AxisAttributes>(node).axis] = 1;
  return store(strided_offsets(type.shape, strides), type);
}

Op source(OpKind kind, std::string_view name, decltype(Op::evaluate) evaluate = nullptr) {
  return {.kind = kind, .name = name, .op_class = OpClass::Source, .infer = infer_source, .evaluate = evaluate};
}

}  // namespace

Ops source_ops() {
  return {
      source(OpKind::Input, "input"),
      source(OpKind::Parameter, "parameter"),
      source(OpKind::Constant, "constant", evaluate_constant),
      source(OpKind::Fill, "fill", evaluate_fill),
      source(OpKind::Iota, "iota", evaluate_iota),
  };
}

Value full_like(const Value& x, Scalar value) { return x.graph().full(x.shape(), value, x.dtype()); }

}  // namespace cotan
