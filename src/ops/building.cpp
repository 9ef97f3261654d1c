// Small builders that rules, passes and importers share.
#include "ops/building.h"

#include <numeric>

#include "ir/host_memory.h"

namespace cotan {

Shape broadcast_shapes(const Shape& a, const Shape& b, const Check& check) {
  if (a == b) return a;
  const Shape& shorter = a.rank() < b.rank() ? a : b;
  Ints sizes = (a.rank() < b.rank() ? b : a).to_vector();
  auto size = sizes.end() - shorter.rank();
  for (const int64_t other : shorter) {
    check(*size == other || *size == 1 || other == 1, "shapes do not broadcast: {} and {}", a, b);
    if (*size == 1) *size = other;
    ++size;
  }
  return sizes;
}

void check_table(std::string_view op, double entries) {
  constexpr double kMostEntries = 1 << 26;
  constexpr size_t kBytesEach = 32;  // with the copies that are made on the way to a constant
  if (entries > kMostEntries)
    fail(ErrorKind::Unsupported, "{} needs a table of {:.0f} entries, past the limit, {:.0f}", op, entries,
         kMostEntries);
  const size_t bytes = static_cast<size_t>(std::max(entries, 0.0)) * kBytesEach;
  if (!has_room_for(bytes)) fail_for_memory(std::string(op), bytes);
}

Ints all_axes(int64_t count) {
  Ints axes(count);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Ints inverse_order(const Ints& order) {
  Ints inverse(order.size());
  for (int64_t axis = 0; axis < std::ssize(order); ++axis) inverse[order[axis]] = axis;
  return inverse;
}

Value reshape_to(const Value& x, const Shape& shape) {
  return x.shape() == shape ? x : emit(OpKind::Reshape, {x}, nullptr, {{shape, x.dtype()}});
}

Value with_rank(const Value& x, int rank) {
  if (x.rank() >= rank) return x;
  Ints sizes(rank - x.rank(), 1);
  sizes.insert(sizes.end(), x.shape().begin(), x.shape().end());
  return reshape_to(x, sizes);
}

Value sum_to(const Value& x, const Shape& shape) {
  const int extra = x.rank() - shape.rank();
  Ints axes;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.shape()[axis] != (axis < extra ? 1 : shape[axis - extra])) axes.push_back(axis);
  }
  return reshape_to(sum(x, axes, {.keep_dims = true}), shape);
}

Value along_axis(const Value& vector, int64_t axis, int rank) {
  return reshape_to(vector, Shape(Ints(rank, 1)).with(axis, vector.shape().element_count()));
}

Value zeros(Graph& graph, const TensorType& type) { return graph.full(type.shape, 0, type.dtype); }

Value add_optional(const Value& a, const Value& b) {
  if (a && b) return a + b;
  return a ? a : b;
}

DType accumulator_type(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16 ? DType::F32 : dtype; }

Value widen(const Value& x) { return accumulator_type(x.dtype()) == x.dtype() ? x : cast(x, DType::F32); }

std::optional<Scalar> fill_value(const Value& x) {
  const Node* node = &x.node();
  while (op_of(*node).op_class == OpClass::View) node = &x.graph().nodes()[node->operands[0].node];
  if (node->kind != OpKind::Fill) return std::nullopt;
  return attributes<FillAttributes>(*node).value;
}

}  // namespace cotan
