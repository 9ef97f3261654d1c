// The arithmetic of strided views.
#include "compiler/view.h"

#include "ops/attributes.h"

namespace cotan {
namespace {

View transposed(const View& view, const Shape& shape, const Ints& order) {
  View result{shape, {}, view.offset};
  for (int axis = 0; axis < shape.rank(); ++axis) result.strides[axis] = view.strides[order[axis]];
  return result;
}

View reversed(View view, const Ints& axes) {
  for (const int64_t axis : axes) {
    view.offset += (view.shape[axis] - 1) * view.strides[axis];
    view.strides[axis] = -view.strides[axis];
  }
  return view;
}

}  // namespace

bool View::is_contiguous() const {
  int64_t expected = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    if (shape[axis] > 1 && strides[axis] != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

View dense_view(const Shape& shape) {
  View view{shape};
  if (shape.element_count() == 0) return view;
  int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    view.strides[axis] = shape[axis] == 1 ? 0 : stride;
    stride *= shape[axis];
  }
  return view;
}

View coalesced(const View& view) {
  Strides sizes{}, strides{};
  size_t rank = 0;
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    const int64_t size = view.shape[axis], stride = view.strides[axis];
    if (size == 1) continue;
    if (rank == 0 || strides[rank - 1] != size * stride) sizes[rank++] = 1;
    sizes[rank - 1] *= size;
    strides[rank - 1] = stride;
  }
  return {Shape(std::span(sizes.data(), rank)), strides, view.offset};
}

std::optional<View> reshaped(const View& view, const Shape& shape) {
  if (shape.element_count() == 0) return dense_view(shape);
  // Each new axis must divide what is left of one run of evenly spaced elements.
  const View runs = coalesced(view);
  View result{shape, {}, view.offset};
  int run = runs.shape.rank();
  int64_t left = 1, stride = 0;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    const int64_t size = shape[axis];
    if (size == 1) continue;
    if (left == 1) {
      left = runs.shape[--run];
      stride = runs.strides[run];
    }
    if (left % size != 0) return std::nullopt;
    result.strides[axis] = stride;
    stride *= size;
    left /= size;
  }
  return result;
}

View broadcast(const View& view, const Shape& shape) { return {shape, view.strides, view.offset}; }

View sliced(const View& view, const Shape& shape, const Ints& start, const Ints& step) {
  View result{shape, {}, view.offset};
  for (int axis = 0; axis < shape.rank(); ++axis) {
    result.offset += start[axis] * view.strides[axis];
    result.strides[axis] = shape[axis] == 1 ? 0 : step[axis] * view.strides[axis];
  }
  return result;
}

std::optional<View> view_through(const Node& node, const View& operand) {
  const Shape& shape = node.results[0].shape;
  switch (node.kind) {
    case OpKind::Transpose: return transposed(operand, shape, attributes<TransposeAttributes>(node).order);
    case OpKind::Broadcast: return broadcast(operand, shape);
    case OpKind::Reverse: return reversed(operand, attributes<AxesAttributes>(node).axes);
    case OpKind::Slice: {
      const auto& slice = attributes<SliceAttributes>(node);
      return sliced(operand, shape, slice.start, slice.step);
    }
    default: return reshaped(operand, shape);
  }
}

}  // namespace cotan
