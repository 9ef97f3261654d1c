// The numbers, lists and arrays that Python may give in place of a Value, where another operand is one.
#include "operands.h"

#include <cotan/bare.h>

namespace bindings {
namespace {

bool is_list(nb::handle object) { return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr()); }

}  // namespace

Value bare_number(Graph& graph, Scalar number) {
  if (number.dtype() == DType::F64) return graph.constant(number.as<double>());
  return number.dtype() == DType::I64 ? graph.constant(number.as<int64_t>()) : graph.constant(number.as<uint64_t>());
}

bool is_operand(nb::handle object) {
  return nb::isinstance<Value>(object) || to_scalar(object) || is_list(object) || nb::hasattr(object, "__array__") ||
         nb::hasattr(object, "__dlpack__");
}

Value to_constant(Graph& graph, nb::handle object) {
  const bool is_plain = PyFloat_CheckExact(object.ptr()) || PyLong_CheckExact(object.ptr());
  if (const auto number = is_plain ? to_scalar(object) : std::nullopt) return bare_number(graph, *number);
  if (!is_list(object)) return graph.constant(to_tensor(object));
  const Tensor numbers = to_tensor(object, DType::F64);
  const bool are_plain = numbers.dtype() == DType::F64 || numbers.dtype() == DType::I64;
  return are_plain ? bare_constant(graph, numbers) : graph.constant(numbers);
}

Operands::Operands(const std::vector<AnyOperand>& all, const Value& fallback) {
  for (const AnyOperand& given : all) {
    if (!nb::isinstance<Value>(given.object)) continue;
    const Value& value = nb::cast<const Value&>(given.object);
    graph_ = &value.graph();
    if (!is_bare(value)) dtype_ = value.dtype();
    has_floats_ = has_floats_ || is_float(value.dtype());
  }
  if (!graph_ && !fallback) throw nb::type_error("an op needs a Value among its operands; `graph.constant` makes one");
  if (!graph_) graph_ = &fallback.graph();
}

Operand Operands::operand(const AnyOperand& given) const {
  const auto number = nb::isinstance<Value>(given.object) ? std::nullopt : to_scalar(given.object);
  return number ? Operand(*number) : Operand(value(given));
}

Value Operands::value(const AnyOperand& given) const {
  const nb::handle object = given.object;
  if (nb::isinstance<Value>(object)) return nb::cast<Value>(object);
  if (!is_operand(object)) refuse(object, "a Value, a number or an array");
  const bool keeps_type = !dtype_ && (!has_floats_ || is_float(to_tensor(object).dtype()));
  if (keeps_type) return to_constant(*graph_, object);
  if (const auto number = to_scalar(object)) return bare_number(*graph_, *number);
  const Tensor array = to_tensor(object, DType::F64);
  return array.dtype() == dtype_ ? graph_->constant(array) : bare_constant(*graph_, array);
}

Values to_values(const std::vector<AnyOperand>& all) {
  if (all.empty()) return {};
  const Operands operands(all);
  Values values;
  for (const AnyOperand& given : all) values.push_back(operands.value(given));
  return values;
}

}  // namespace bindings
