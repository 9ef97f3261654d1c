// Reads the strides that a chain of views gives, to see along which axes a value varies.
#include "compiler/per_channel.h"

#include "ops/building.h"

namespace cotan {

std::optional<View> view_of_source(const Value& x) {
  std::vector<const Node*> views;
  Value source = x;
  for (; op_of(source.node()).op_class == OpClass::View; source = x.graph().value(views.back()->operands[0]))
    views.push_back(&source.node());
  std::optional<View> view = dense_view(source.shape());
  for (; view && !views.empty(); views.pop_back()) view = view_through(*views.back(), *view);
  return view;
}

bool is_per_channel(const Value& x, std::optional<int> channel_axis) {
  if (fill_value(x)) return true;
  std::optional<View> view = view_of_source(x);
  if (!view) return false;
  if (channel_axis) view->strides[*channel_axis] = 0;
  return view->strides == Strides{};
}

Value channel_vector(const Value& x, std::optional<int> channel_axis) {
  const Shape channels{channel_axis ? x.shape()[*channel_axis] : 1};
  if (const std::optional<Scalar> value = fill_value(x)) return x.graph().full(channels, *value, x.dtype());
  const Shape line = Shape(Ints(x.rank(), 1)).with(channel_axis.value_or(0), channels[0]);
  const SliceAttributes corner{Ints(x.rank(), 0), Ints(x.rank(), 1)};
  return reshape_to(emit(OpKind::Slice, {x}, make_attributes(corner), {{line, x.dtype()}}), channels);
}

}  // namespace cotan
