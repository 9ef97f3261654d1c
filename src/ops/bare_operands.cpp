// What an op does with bare operands: either its result is bare too, or they take a type.
#include "ops/bare_operands.h"

#include "ir/bare.h"
#include "ir/elements.h"
#include "ops/building.h"
#include "ops/open_sizes.h"

namespace cotan {
namespace {

using Origin = Bare::Origin;

bool is_any(OpKind kind, std::initializer_list<OpKind> kinds) { return std::ranges::count(kinds, kind) > 0; }

/// The operands that the result's elements come from. The others only choose among those.
std::span<const Value> data_operands(OpKind kind, std::span<const Value> operands) {
  if (kind == OpKind::Select) return operands.subspan(1);
  return kind == OpKind::Gather ? operands.first(1) : operands;
}

/// An elementwise op on single numbers, in f64.
Scalar compute(Node node, const Values& operands) {
  const auto exact = [](DType dtype) { return is_float(dtype) ? DType::F64 : dtype; };
  Tensors numbers;
  for (const Value& operand : operands)
    numbers.push_back(Tensor::full({}, find_bare(operand)->number, exact(operand.dtype())));
  node.results[0] = {{}, exact(node.results[0].dtype)};
  return element(evaluate(node, numbers)[0], 0);
}

}  // namespace

bool gives_bare(OpKind kind, const Values& operands) {
  using enum OpKind;
  const bool suits_any_type = (op_of(kind).op_class != OpClass::Other && kind != Cast) ||
                              is_any(kind, {Concat, Pad, Gather, CumSum, MatMul, StopGradient});
  // A quotient of integers has been truncated, and must not pass for the fraction beside a float.
  if (is_any(kind, {Div, Pow}) && is_integer(operands[0].dtype())) return false;
  return suits_any_type && std::ranges::all_of(data_operands(kind, operands), find_bare);
}

Value mark_result(const Value& result, const Values& operands) {
  using enum OpKind;
  const Node& node = result.node();
  const OpClass op_class = op_of(node).op_class;
  const auto is_number = [](const Value& operand) { return find_bare(operand) && find_bare(operand)->is_number(); };
  if (std::ranges::all_of(operands, is_number)) {
    if (op_class == OpClass::View) return mark_bare(result, *find_bare(operands[0]));
    // While sizes are open the number may be one, and a file needs the steps that lead from it.
    if (op_class == OpClass::Elementwise && !sizes_are_open())
      return mark_bare(result, {.origin = Origin::Given, .number = compute(node, operands)});
  }
  const auto is_computed = [](const Value& operand) { return find_bare(operand)->origin == Origin::Computed; };
  const bool only_moves = (op_class == OpClass::View || is_any(node.kind, {Select, Concat, Gather})) &&
                          std::ranges::none_of(data_operands(node.kind, operands), is_computed);
  return mark_bare(result, {.origin = only_moves ? Origin::Moved : Origin::Computed});
}

Values with_types_taken(OpKind kind, Values operands) {
  using enum OpKind;
  if (is_any(kind, {Scan, While, Cond, CustomGradient, Guard, Barrier})) return operands;  // whose types are settled
  const auto typed = std::ranges::find_if(operands, [](const Value& x) { return is_float(x.dtype()) && !is_bare(x); });
  const bool has_type = typed != operands.end();
  DType dtype = has_type ? typed->dtype() : DType::F32;
  if (op_of(kind).is_composite()) dtype = accumulator_type(dtype);  // these take weights and tables of f32 too
  for (Value& operand : operands) {
    if (is_integer(operand.dtype()) || !find_bare(operand)) continue;
    const bool only_decides = operand.dtype() == DType::Bool || is_any(kind, {ArgMax, ArgMin, ArgSort});
    operand = meet(operand, only_decides && !has_type ? model_float(operand.graph()) : dtype, op_of(kind).name);
  }
  return operands;
}

}  // namespace cotan
