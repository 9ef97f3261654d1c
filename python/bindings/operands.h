// The numbers, lists and arrays that Python may give in place of a Value, where another operand is one.
#pragma once

#include "conversions.h"

namespace bindings {

using AnyOperand = COTAN_TYPED("cotan._core.Value | numpy.typing.ArrayLike");

/// Whether it is a Value, a number, a list or an array.
bool is_operand(nb::handle object);

Value bare_number(Graph& graph, Scalar number);
/// Python's own numbers and lists are bare, and an array has its type.
Value to_constant(Graph& graph, nb::handle object);

/// Converts the operands of an op that wants one type. An array takes the type of the Values. If those are bare,
/// it gives them its own, unless that would make integers of floats.
class Operands {
 public:
  /// `fallback` gives the graph if none of them is a Value.
  explicit Operands(const std::vector<AnyOperand>& all, const Value& fallback = {});

  Operand operand(const AnyOperand& given) const;
  Value value(const AnyOperand& given) const;
  Graph& graph() const { return *graph_; }

 private:
  Graph* graph_ = nullptr;
  std::optional<DType> dtype_;  ///< Of a Value that is not bare.
  bool has_floats_ = false;
};

/// Each of them, converted so.
Values to_values(const std::vector<AnyOperand>& all);

}  // namespace bindings
