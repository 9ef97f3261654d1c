// A stable partition of positions, by a cumulative sum and a scatter.
#include "transforms/selection.h"

#include "cotan/stages.h"
#include "ir/elements.h"
#include "ops/building.h"

namespace cotan {

Padded nonzero_positions(const Value& x) {
  Graph& graph = x.graph();
  const int64_t size = x.shape().element_count();
  if (size == 0) return {graph.full({0}, 0, DType::I64), graph.full({}, 0, DType::I64)};
  const DType counter = size <= INT32_MAX ? DType::I32 : DType::I64;
  const Value is_chosen = reshape(cast(x, DType::Bool), {size}), position = graph.iota({size}, 0, counter);
  const Value chosen_so_far = cumsum(cast(is_chosen, counter)), count = slice(chosen_so_far, 0, {size - 1, size});
  const Value place = where(is_chosen, chosen_so_far - 1, count + (position - chosen_so_far));
  return {scatter_along(graph.full({size}, 0, DType::I64), place, cast(position, DType::I64), 0), reshape(count, {})};
}

Value coordinates_of(const Value& positions, const Shape& shape) {
  if (positions.shape()[0] == 0 || shape.rank() == 0)
    return positions.graph().full({positions.shape()[0], shape.rank()}, 0, DType::I64);
  const Ints strides = strides_of(shape);
  Values coordinates;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const Value steps = strides[axis] == 1 ? positions : positions / strides[axis];
    coordinates.push_back(axis == 0 ? steps : fmod(steps, shape[axis]));
  }
  return stack(coordinates, -1);
}

Value nonzero(const Value& x) { return coordinates_of(without_padding(nonzero_positions(x)), x.shape()); }

}  // namespace cotan
