// Convolutions as MLX's one general convolution or as a matmul, and pools as reductions of a view of their windows.
#include <cmath>

#include "backends/mlx/rewrites.h"
#include "ops/building.h"
#include "ops/window.h"

namespace cotan::mlx {
namespace {

/// Pads or crops the spatial axes.
Value pad_space(const Value& x, Ints before, Ints after, Scalar value = 0) {
  for (Ints* side : {&before, &after}) {
    side->insert(side->begin(), 0);
    side->push_back(0);
  }
  return pad(x, before, after, {.value = value});
}

/// [N, places..., C, window...], where `y` has the places.
Value windows_of(const Value& x, const WindowAttributes& window, const Shape& y, Scalar padding) {
  Ints sizes = y.with(0, x.shape()[0]).with(-1, x.shape()[-1]).to_vector();
  sizes.insert(sizes.end(), window.window.begin(), window.window.end());
  return emit_own(Windows{window.stride, window.dilation}, {pad_space(x, window.before, window.after, padding)},
                  {sizes, x.dtype()});
}

/// The last axes of `windows_of`.
Ints window_axes(const WindowAttributes& window) {
  Ints axes = all_axes(window.spatial_rank());
  for (int64_t& axis : axes) axis += window.spatial_rank() + 2;
  return axes;
}

/// `w` is [C_out, C / groups, window...].
Value convolve(const Value& x, const Value& w, Convolution convolution, const Shape& y) {
  if (const int64_t groups = convolution.groups;
      groups > 1 && x.rank() == 5) {  // MLX has no groups in three dimensions
    convolution.groups = 1;
    const Values xs = split(x, Ints(groups, w.shape()[1]), -1), ws = split(w, Ints(groups, y[-1] / groups), 0);
    Values ys;
    for (int64_t i = 0; i < groups; ++i) ys.push_back(convolve(xs[i], ws[i], convolution, y.with(-1, y[-1] / groups)));
    return concat(ys, -1);
  }
  const Value moved = move_axis(w, 1, -1);  // a copy of it can be hoisted, and a view cannot
  return emit_own(std::move(convolution), {x, emit_own(Dense{}, {moved}, moved.type())}, {y, x.dtype()});
}

Value fit_forward(const Application& op, const WindowAttributes& window) {
  const Ints ones(window.spatial_rank(), 1);
  Convolution convolution{window.stride, window.before, window.after, window.dilation, ones, window.groups};
  if (std::min(std::ranges::min(window.before), std::ranges::min(window.after)) >= 0)
    return convolve(op[0], op[1], convolution, op.type().shape);
  convolution.before = convolution.after = Ints(ones.size());
  return convolve(pad_space(op[0], window.before, window.after), op[1], convolution, op.type().shape);
}

/// Spreads dy out by the stride, and slides the mirrored weights over it, with their two kinds of channel swapped.
Value fit_backward_input(const Application& op, const WindowAttributes& window) {
  const Value &dy = op[0], &w = op[1];
  const int64_t groups = window.groups, outputs = w.shape()[0] / groups, inputs = w.shape()[1];
  const Value taps = transpose(reshape(w, {groups, outputs, inputs, -1}), {0, 2, 1, 3});
  const Value mirrored = reshape_to(reverse(taps, {3}), w.shape().with(0, groups * inputs).with(1, outputs));

  Convolution convolution{Ints(window.spatial_rank(), 1), {}, {}, window.dilation, window.stride, groups};
  Ints crop_before, crop_after;
  Shape uncropped = op.type().shape;
  for (int i = 0; i < window.spatial_rank(); ++i) {
    const int64_t size = uncropped[i + 1], before = reach(window, i) - 1 - window.before[i];
    const int64_t after = size + window.before[i] - ((dy.shape()[i + 1] - 1) * window.stride[i] + 1);
    crop_before.push_back(std::min<int64_t>(before, 0));
    crop_after.push_back(std::min<int64_t>(after, 0));
    convolution.before.push_back(before - crop_before[i]);
    convolution.after.push_back(after - crop_after[i]);
    uncropped = uncropped.with(i + 1, size - crop_before[i] - crop_after[i]);
  }
  return pad_space(convolve(dy, mirrored, convolution, uncropped), crop_before, crop_after);
}

Value fit_backward_weight(const Application& op, const WindowAttributes& window) {
  const Value& dy = op[1];
  const Ints by_group{dy.shape().with(-1, 1).element_count(), window.groups, -1};
  const Value patches = reshape(windows_of(op[0], window, dy.shape(), 0), by_group);
  const Value dw = matmul(transpose(reshape(dy, by_group), {1, 2, 0}), transpose(patches, {1, 0, 2}));
  return reshape_to(dw, op.type().shape);
}

/// The maxima and their positions. Padding has the last position of all, so that it loses even a tie.
Values fit_max_pool(const Application& op, const WindowAttributes& window) {
  const Value& x = op[0];
  const Shape &y = op.type().shape, image = x.shape().with(0, 1).with(-1, 1);
  const Value values = windows_of(x, window, y, -HUGE_VAL);
  const Value largest = reduce_max(values, window_axes(window), {.keep_dims = true});
  const Value positions = reshape_to(op.graph.iota({image.element_count()}, 0, DType::I32), image);
  const Value winners =
      where(equal(values, largest) | is_nan(values), windows_of(positions, window, y, INT32_MAX), INT32_MAX);
  return {reshape_to(largest, y), reduce_min(winners, window_axes(window))};
}

}  // namespace

Graph fit_windows(const Graph& graph) {
  return rewrite(graph, [](const Application& op, size_t) -> Values {
    const auto* window = find_attributes<WindowAttributes>(op.node);
    if (!window || touches_nothing(op)) return {};
    switch (op.node.kind) {
      case OpKind::Conv: return {fit_forward(op, *window)};
      case OpKind::ConvBackwardInput: return {fit_backward_input(op, *window)};
      case OpKind::ConvBackwardWeight: return {fit_backward_weight(op, *window)};
      case OpKind::WindowSum: return {sum(windows_of(op[0], *window, op.type().shape, 0), window_axes(*window))};
      case OpKind::WindowArgMax: return {fit_max_pool(op, *window)[1]};
      case OpKind::MaxPool: return fit_max_pool(op, *window);
      default: return {};
    }
  });
}

}  // namespace cotan::mlx
