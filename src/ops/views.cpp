// The primitives that only rearrange: reshape, transpose, broadcast, slice and reverse.
#include "ops/views.h"

#include "ops/family.h"
#include "ops/open_sizes.h"

namespace cotan {
namespace {

Ints prepended(int64_t first, Ints rest) {
  rest.insert(rest.begin(), first);
  return rest;
}

Ints shifted(Ints axes) {
  for (int64_t& axis : axes) ++axis;
  return axes;
}

Tensor evaluate_view(const Node& node, const Tensors& operands) {
  const Shape& shape = node.results[0].shape;
  const auto [strides, offset] = placement_of(node, operands[0].shape());
  return take(operands[0], strided_offsets(shape, strides, offset), shape);
}

Op reshape_op() {
  return {
      .kind = OpKind::Reshape,
      .name = "reshape",
      .infer =
          [](const Node& node, const Types& operands, const Check& check) {
            const Shape& shape = stated_type(node, check).shape;
            check(shape.element_count() == operands.at(0).shape.element_count(),
                  "{} and {} have different numbers of elements", operands[0].shape, shape);
            return Types{{shape, operands[0].dtype}};
          },
      .evaluate = [](const Node& node, const Tensors& operands) { return operands[0].reshape(node.results[0].shape); },
      .transpose = [](const Application& op, const Value& cotangent, size_t) { return reshape_like(cotangent, op[0]); },
      .batch = batch_leading};
}

Op transpose_op() {
  return {.kind = OpKind::Transpose,
          .name = "transpose",
          .infer =
              [](const Node& node, const Types& operands, const Check& check) {
                const Ints& order = attributes<TransposeAttributes>(node).order;
                const Shape& shape = operands.at(0).shape;
                check(check.axes(order, shape.rank()).size() == shape.rank(), "{} is no order for {}", order, shape);
                Ints sizes;
                for (const int64_t axis : order) sizes.push_back(shape[axis]);
                return Types{{sizes, operands[0].dtype}};
              },
          .evaluate = evaluate_view,
          .transpose =
              [](const Application& op, const Value& cotangent, size_t) {
                return transpose(cotangent, inverse_order(op.attributes<TransposeAttributes>().order));
              },
          .batch =
              [](const Application& op, const Mapped&, int64_t) {
                return Values{transpose(op[0], prepended(0, shifted(op.attributes<TransposeAttributes>().order)))};
              }};
}

Op broadcast_op() {
  return {.kind = OpKind::Broadcast,
          .name = "broadcast",
          .infer =
              [](const Node& node, const Types& operands, const Check& check) {
                check_broadcasts(operands.at(0), stated_type(node, check).shape, "shape", check);
                return Types{{node.results[0].shape, operands[0].dtype}};
              },
          .evaluate = evaluate_view,
          .transpose = [](const Application& op, const Value& cotangent,
                          size_t) { return sum_to(cotangent, op[0].shape()); },
          .batch = batch_leading};
}

/// How far `count` elements reach when they are `step` apart.
int64_t extent(int64_t count, int64_t step) { return count == 0 ? 0 : (count - 1) * step + 1; }

Types infer_slice(const Node& node, const Types& operands, const Check& check) {
  const auto& [start, step] = attributes<SliceAttributes>(node);
  const Shape &shape = stated_type(node, check).shape, &whole = operands.at(0).shape;
  check(shape.rank() == whole.rank() && start.size() == whole.rank() && step.size() == whole.rank(), "ranks differ");
  for (int axis = 0; axis < shape.rank(); ++axis) {
    check(start[axis] >= 0 && step[axis] > 0 && start[axis] + extent(shape[axis], step[axis]) <= whole[axis],
          "{} from {} in steps of {} does not lie in {}", shape, start, step, whole);
  }
  return {{shape, operands[0].dtype}};
}

Value transpose_slice(const Application& op, const Value& cotangent, size_t /*operand*/) {
  const auto& [start, step] = op.attributes<SliceAttributes>();
  PadAttributes padding{.before = start, .value = 0.0};
  for (int axis = 0; axis < cotangent.rank(); ++axis) {
    padding.after.push_back(op[0].shape()[axis] - start[axis] - extent(cotangent.shape()[axis], step[axis]));
    padding.interior.push_back(step[axis] - 1);
  }
  return emit(OpKind::Pad, {cotangent}, make_attributes(padding));
}

Values batch_slice(const Application& op, const Mapped& /*mapped*/, int64_t size) {
  const auto& [start, step] = op.attributes<SliceAttributes>();
  return emit_all(OpKind::Slice, op.operands, make_attributes(SliceAttributes{prepended(0, start), prepended(1, step)}),
                  {{batched(op.type().shape, size), op.type().dtype}});
}

Op reverse_op() {
  return {.kind = OpKind::Reverse,
          .name = "reverse",
          .infer = [](const Node&, const Types& operands, const Check&) { return Types{operands.at(0)}; },
          .evaluate = evaluate_view,
          .transpose = [](const Application& op, const Value& cotangent, size_t) { return reapply(op, {cotangent}); },
          .batch = [](const Application& op, const Mapped&,
                      int64_t) { return Values{reverse(op[0], shifted(op.attributes<AxesAttributes>().axes))}; }};
}

Value slice_forward(const Value& x, int64_t axis, int64_t start, int64_t count, int64_t step) {
  const bool as_asked = sizes_are_open();
  if (count == x.shape()[axis] && !as_asked) return x;
  SliceAttributes range{Ints(x.rank()), Ints(x.rank(), 1)};
  if (count > 0 || as_asked) range.start[axis] = std::min(start, x.shape()[axis]);
  if (count > 1 || as_asked) range.step[axis] = step;
  return emit(OpKind::Slice, {x}, make_attributes(range), {{x.shape().with(axis, count), x.dtype()}});
}

}  // namespace

Placement placement_of(const Node& view, const Shape& operand) {
  if (view.kind == OpKind::Reshape) return {strides_of(view.results[0].shape)};
  const Ints dense = strides_of(operand);
  Placement placement{dense};
  auto& [strides, offset] = placement;
  for (int axis = 0; axis < operand.rank(); ++axis) {
    if (const auto* transpose = find_attributes<TransposeAttributes>(view)) {
      strides[axis] = dense[transpose->order[axis]];
    } else if (const auto* slice = find_attributes<SliceAttributes>(view)) {
      offset += slice->start[axis] * dense[axis];
      strides[axis] *= slice->step[axis];
    } else if (view.kind == OpKind::Broadcast) {
      if (operand[axis] == 1) strides[axis] = 0;
    } else if (std::ranges::binary_search(attributes<AxesAttributes>(view).axes, axis)) {  // reversed
      offset += (operand[axis] - 1) * dense[axis];
      strides[axis] = -dense[axis];
    }
  }
  return placement;
}

std::string describe(const TransposeAttributes& transpose) { return fmt::format("order={}", transpose.order); }
std::string describe(const SliceAttributes& slice) { return fmt::format("start={} step={}", slice.start, slice.step); }

Ops view_ops() {
  Ops ops{reshape_op(),
          transpose_op(),
          broadcast_op(),
          reverse_op(),
          {.kind = OpKind::Slice,
           .name = "slice",
           .infer = infer_slice,
           .evaluate = evaluate_view,
           .transpose = transpose_slice,
           .batch = batch_slice}};
  for (Op& op : ops) {
    op.op_class = OpClass::View;
    op.jvp = linear_jvp;
  }
  return ops;
}

Value reshape(const Value& x, const Ints& sizes) {
  const Check check("reshape", x);
  Ints settled = sizes;
  const auto open = std::find(settled.begin(), settled.end(), -1);
  if (open != settled.end()) *open = 1;
  check(std::all_of(settled.begin(), settled.end(), [](int64_t size) { return size >= 0; }),
        "only one size may be negative, and that -1, but they are {}", sizes);
  if (open != settled.end()) {
    const int64_t rest = Shape(settled).element_count();
    check(rest > 0 && x.shape().element_count() % rest == 0, "{} does not divide into {}", x.shape(), sizes);
    *open = x.shape().element_count() / rest;
  }
  return reshape_to(x, settled);
}

Value reshape_like(const Value& x, const Value& like) { return reshape_to(x, like.shape()); }

Value flatten(const Value& x, int64_t first_axis) {
  const int64_t kept = Check("flatten", x).axis(first_axis, std::max(x.rank(), 1));
  Ints sizes(x.shape().begin(), x.shape().begin() + kept);
  sizes.push_back(Shape(std::span(x.shape().begin() + kept, x.shape().end())).element_count());
  return reshape_to(x, sizes);
}

Value squeeze(const Value& x, const Ints& axes) {
  const Check check("squeeze", x);
  const Ints sorted = check.axes(axes, x.rank());
  Ints sizes = x.shape().to_vector();
  for (auto axis = sorted.rbegin(); axis != sorted.rend(); ++axis) {
    check(sizes[*axis] == 1, "axis {} of {} is not of size 1", *axis, x.shape());
    sizes.erase(sizes.begin() + *axis);
  }
  return note_call(reshape_to(x, sizes), {BuilderCall::Kind::Squeeze, x.id(), sorted});
}

Value unsqueeze(const Value& x, const Ints& axes) {
  const Check check("unsqueeze", x);
  const Ints sorted = check.axes(axes, x.rank() + static_cast<int>(axes.size()));
  Ints sizes = x.shape().to_vector();
  for (const int64_t axis : sorted) sizes.insert(sizes.begin() + axis, 1);
  return note_call(reshape_to(x, sizes), {BuilderCall::Kind::Unsqueeze, x.id(), sorted});
}

Value transpose(const Value& x, const Ints& order) {
  const Check check("transpose", x);
  Ints axes;
  for (const int64_t axis : order) axes.push_back(check.axis(axis, x.rank()));
  return axes == all_axes(x.rank()) ? x : emit(OpKind::Transpose, {x}, make_attributes(TransposeAttributes{axes}));
}

Value transpose(const Value& x) {
  Check("transpose", x)(x.rank() >= 2, "needs two axes to swap, but was given {}", x.shape());
  return move_axis(x, -1, -2);
}

Value move_axis(const Value& x, int64_t from, int64_t to) {
  const Check check("move_axis", x);
  const int64_t moved = check.axis(from, x.rank()), place = check.axis(to, x.rank());
  Ints order = all_axes(x.rank());
  order.erase(order.begin() + moved);
  order.insert(order.begin() + place, moved);
  return transpose(x, order);
}

Value broadcast_to(const Value& x, const Shape& shape) {
  const Value ranked = with_rank(x, shape.rank());
  return ranked.shape() == shape ? ranked : emit(OpKind::Broadcast, {ranked}, nullptr, {{shape, x.dtype()}});
}

Value reverse(const Value& x, const Ints& axes) {
  const Ints sorted = Check("reverse", x).axes(axes, x.rank());
  return sorted.empty() ? x : emit(OpKind::Reverse, {x}, make_attributes(AxesAttributes{sorted}));
}

Value slice(const Value& x, int64_t axis, const Range& range) {
  const Check check("slice", x);
  axis = check.axis(axis, x.rank());
  check(range.step != 0, "the step is 0");
  constexpr int64_t kUsualSteps = 1 << 16;  // stay as they are; a longer one is cut so that no sum overflows
  const int64_t size = x.shape()[axis], longest = std::max(size + 1, kUsualSteps);
  const int64_t step = std::clamp(range.step, -longest, longest);
  const int64_t lowest = step > 0 ? 0 : -1, highest = size + lowest;
  const auto settle = [&](std::optional<int64_t> bound, int64_t absent) {
    return bound ? std::clamp(*bound < 0 ? *bound + size : *bound, lowest, highest) : absent;
  };
  if (step > 0) {
    const int64_t start = settle(range.start, lowest), stop = settle(range.stop, highest);
    const Value part = slice_forward(x, axis, start, std::max<int64_t>(stop - start + step - 1, 0) / step, step);
    return note_call(part, {BuilderCall::Kind::Slice, x.id(), {axis}, range});
  }
  const int64_t start = settle(range.start, highest), stop = settle(range.stop, lowest);
  const int64_t count = std::max<int64_t>(start - stop - step - 1, 0) / -step;
  return reverse(slice_forward(x, axis, start + (count - 1) * step, count, -step), {axis});
}

Values split(const Value& x, const Ints& sizes, int64_t axis) {
  const Check check("split", x);
  axis = check.axis(axis, x.rank());
  Values parts;
  int64_t start = 0;
  for (const int64_t size : sizes) {
    if (size < 0 || size > x.shape()[axis] - start) break;
    parts.push_back(slice_forward(x, axis, start, size, 1));
    start += size;
  }
  check(parts.size() == sizes.size() && start == x.shape()[axis], "sizes {} do not add up to axis {} of {}", sizes,
        axis, x.shape());
  return parts;
}

Value tile(const Value& x, const Ints& repeats) {
  const Check check("tile", x);
  check(repeats.size() == x.rank(), "{} needs a count for each axis, but was given {}", x.shape(), repeats);
  Value tiled = x;
  for (int axis = 0; axis < x.rank(); ++axis) {
    check(repeats[axis] >= 0, "a count in {} is negative", repeats);
    if (repeats[axis] == 1) continue;
    const auto [outer, length, inner] = split_at(tiled.shape(), axis);
    const Value copies =
        broadcast_to(reshape_to(tiled, {outer, 1, length, inner}), {outer, repeats[axis], length, inner});
    tiled = reshape_to(copies, tiled.shape().with(axis, repeats[axis] * length));
  }
  return tiled;
}

}  // namespace cotan
