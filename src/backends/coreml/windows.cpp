// Convolutions and pools. With weights that are not stored, Core ML's convolution takes no dilation, its transposed one
// is not documented to work, and Apple tests neither in three dimensions.
#include <utility>

#include "backends/coreml/rewrites.h"
#include "ops/building.h"
#include "ops/window.h"

namespace cotan::coreml {
namespace {

/// A list for the spatial axes as one for all axes.
Ints with_leading_zeros(Ints spatial) {
  spatial.insert(spatial.begin(), 2, 0);
  return spatial;
}

/// Moves the elements of the spatial axes `steps` apart, with zeros between them.
Value spread(const Value& x, Ints steps) {
  for (int64_t& step : steps) --step;
  const Ints none(x.rank());
  return emit(OpKind::Pad, {x}, make_attributes(PadAttributes{none, none, with_leading_zeros(steps), 0.0}));
}

Value convolve(Value x, Value w, WindowAttributes window);

/// In two dimensions, with the depth of the result as more samples and that of the window as more channels.
Value convolve_slices(const Value& x, const Value& w, WindowAttributes window) {
  const int64_t samples = x.shape()[0], taps = window.window[0];
  const int64_t depth = slide(window, x.shape(), Check("conv", x))[2];
  const Value padded = pad(x, {0, 0, window.before[0], 0, 0}, {0, 0, window.after[0], 0, 0});
  const Value planes =
      x.graph().iota({depth, 1}, 0, DType::I32) * window.stride[0] + x.graph().iota({1, taps}, 1, DType::I32);
  const Value slices = move_axis(gather(padded, planes, 2), 2, 1);
  for (Ints* list : {&window.window, &window.stride, &window.dilation, &window.before, &window.after}) {
    list->erase(list->begin());
  }
  const Value y = convolve(reshape(slices, {samples * depth, -1, x.shape()[3], x.shape()[4]}),
                           reshape(w, {w.shape()[0], -1, w.shape()[3], w.shape()[4]}), window);
  return move_axis(reshape(y, {samples, depth, y.shape()[1], y.shape()[2], y.shape()[3]}), 1, 2);
}

/// The window's size is taken from the weights, and its padding may be negative.
Value convolve(Value x, Value w, WindowAttributes window) {
  if (!is_stored(w)) w = spread(w, std::exchange(window.dilation, Ints(window.spatial_rank(), 1)));
  window.window.assign(w.shape().begin() + 2, w.shape().end());
  const auto is_negative = [](int64_t padding) { return padding < 0; };
  if (std::ranges::any_of(window.before, is_negative) || std::ranges::any_of(window.after, is_negative)) {
    const Ints none(window.spatial_rank());
    x = pad(x, with_leading_zeros(std::exchange(window.before, none)),
            with_leading_zeros(std::exchange(window.after, none)));
  }
  if (!is_stored(w) && window.spatial_rank() == 3) return convolve_slices(x, w, window);
  return emit(OpKind::Conv, {x, w}, make_attributes(window));
}

/// [groups * A, B, ...] as [groups * B, A, ...].
Value swap_within_groups(const Value& x, int64_t groups) {
  const int64_t a = x.shape()[0] / groups, b = x.shape()[1];
  return reshape_to(transpose(reshape(x, {groups, a, b, -1}), {0, 2, 1, 3}), x.shape().with(1, a).with(0, groups * b));
}

/// The part of the input that the windows of `y` cover, from the start of the padding.
int64_t covered(const WindowAttributes& window, const Shape& y, int axis) {
  return (y[axis + 2] - 1) * window.stride[axis] + reach(window, axis);
}

Value input_gradient(const Value& dy, const Value& w, const WindowAttributes& window, const TensorType& x) {
  const int count = window.spatial_rank();
  Ints whole = x.shape.to_vector(), before(count), after(count);
  for (int axis = 0; axis < count; ++axis) {
    whole[axis + 2] = covered(window, dy.shape(), axis);
    before[axis] = -window.before[axis];
    after[axis] = x.shape[axis + 2] + window.before[axis] - whole[axis + 2];
  }
  WindowAttributes other = window;
  if (is_stored(w)) {
    other.before = other.after = Ints(count);
    const Value dx = emit(OpKind::ConvBackwardInput, {dy, w}, make_attributes(other), {{whole, x.dtype}});
    return pad(dx, with_leading_zeros(before), with_leading_zeros(after));
  }
  Ints spatial_axes;
  for (int axis = 0; axis < count; ++axis) {
    spatial_axes.push_back(axis + 2);
    other.stride[axis] = 1;
    other.before[axis] = before[axis] + reach(window, axis) - 1;
    other.after[axis] = after[axis] + reach(window, axis) - 1;
  }
  return convolve(spread(dy, window.stride), reverse(swap_within_groups(w, window.groups), spatial_axes), other);
}

/// Slides dy over x, with the samples as the channels that are summed.
Value weight_gradient(const Value& x, const Value& dy, const WindowAttributes& window) {
  WindowAttributes other = window;
  std::swap(other.stride, other.dilation);
  for (int axis = 0; axis < window.spatial_rank(); ++axis) {
    other.after[axis] = covered(window, dy.shape(), axis) - window.before[axis] - x.shape()[axis + 2];
  }
  const int64_t samples = x.shape()[0], channels = x.shape()[1] / window.groups;
  const Value by_channel = transpose(reshape(x, {samples, window.groups, channels, -1}), {2, 1, 0, 3});
  const Value images = reshape_to(by_channel, x.shape().with(0, channels).with(1, window.groups * samples));
  return move_axis(convolve(images, move_axis(dy, 0, 1), other), 0, 1);
}

Value window_sum(const Value& x, WindowAttributes window) {
  window.groups = x.shape()[1];
  const Shape weights = Shape(with_leading_zeros(window.window)).with(0, window.groups).with(1, 1);
  return convolve(x, x.graph().full(weights, 1, x.dtype()), window);
}

/// [taps, outputs]: the position that each tap of each window reads. One in the padding is -1.
Tensor tap_positions(const WindowAttributes& window, const Shape& x, const Shape& y) {
  const int64_t outputs = spatial_shape(window, y).element_count();
  Tensor table = Tensor::full({Shape(window.window).element_count(), outputs}, -1, DType::I32);
  const std::span<int32_t> positions = table.mutable_data<int32_t>();
  for (const Run& run : runs_of(window, x, y)) {
    for (int64_t i = 0; i < run.count; ++i) {
      positions[run.tap * outputs + run.output + i] = static_cast<int32_t>(run.input + i * window.stride.back());
    }
  }
  return table;
}

/// The lowest position that holds its window's maximum. A tap in the padding reads its window's last element instead.
Value window_argmax(const Value& x, const WindowAttributes& window, const Shape& y) {
  const Tensor table = tap_positions(window, x.shape(), y);
  const int64_t taps = table.shape()[0], outputs = table.shape()[1];
  const std::span<int32_t> entries = table.mutable_data<int32_t>();
  for (int64_t output = 0; output < outputs; ++output) {
    int32_t last = 0;
    for (int64_t tap = 0; tap < taps; ++tap) last = std::max(last, entries[tap * outputs + output]);
    for (int64_t tap = 0; tap < taps; ++tap) {
      if (int32_t& entry = entries[tap * outputs + output]; entry < 0) entry = last;
    }
  }
  const Value positions = x.graph().constant(table);
  const Value windows =
      reshape(take(reshape(x, {y[0] * y[1], -1}), reshape(positions, {1, -1}), 1), {-1, taps, outputs});
  const Value wins = equal(windows, reduce_max(windows, {1}, {.keep_dims = true})) | is_nan(windows);
  return reshape_to(reduce_min(where(wins, positions, INT32_MAX), {1}), y);
}

/// Each position looks up the windows that cover it, and sums the gradients of those that it won. Nothing is multiplied
/// by zero, so a gradient that is not finite reaches its winner alone.
Value maxpool_backward(const Application& op) {
  const WindowAttributes& window = op.attributes<WindowAttributes>();
  const Shape& x = op.type().shape;
  const int64_t planes = x[0] * x[1], inputs = spatial_shape(window, x).element_count();
  // [covers, inputs]: a window, and the position that must have won it. Where there is no such window, none can have.
  std::vector<int32_t> windows(inputs), winners(inputs, INT32_MAX);
  Ints covers(inputs);
  for (const Run& run : runs_of(window, x, op[1].shape())) {
    for (int64_t i = 0; i < run.count; ++i) {
      const int64_t input = run.input + i * window.stride.back();
      const size_t at = covers[input]++ * inputs + input;
      if (at >= windows.size()) {
        windows.resize(windows.size() + inputs);
        winners.resize(windows.size(), INT32_MAX);
      }
      windows[at] = static_cast<int32_t>(run.output + i);
      winners[at] = static_cast<int32_t>(input);
    }
  }
  const Shape row{1, std::ssize(windows)};
  const Value covering = op.graph.constant(Tensor(windows, row));
  const auto of_covering = [&](const Value& y) { return take(reshape(y, {planes, -1}), covering, 1); };
  const Value shares = where(equal(of_covering(op[0]), op.graph.constant(Tensor(winners, row))), of_covering(op[1]), 0);
  return reshape_to(sum(reshape(shares, {planes, -1, inputs}), {1}), x);
}

}  // namespace

Graph expand_windows(const Graph& graph) {
  return rewrite(graph, [](const Application& op, size_t) -> Values {
    const auto* window = find_attributes<WindowAttributes>(op.node);
    if (!window) return {};
    switch (op.node.kind) {
      case OpKind::Conv: return {convolve(op[0], op[1], *window)};
      case OpKind::ConvBackwardInput: return {input_gradient(op[0], op[1], *window, op.type())};
      case OpKind::ConvBackwardWeight: return {weight_gradient(op[0], op[1], *window)};
      case OpKind::WindowSum: return {window_sum(op[0], *window)};
      case OpKind::WindowArgMax: return {window_argmax(op[0], *window, op.type().shape)};
      case OpKind::MaxPool: return {copy_node(op)[0], window_argmax(op[0], *window, op.type().shape)};
      case OpKind::MaxPoolBackward: return {maxpool_backward(op)};
      default: return {};
    }
  });
}

}  // namespace cotan::coreml
