// The geometry that convolutions and pools share.
#include "ops/window.h"

#include "ops/family.h"

namespace cotan {
namespace {

constexpr int64_t kMostExtent = int64_t{1} << 30;  // of a window's sizes and steps, so that products cannot overflow

/// The order that takes [N, ..., C] to [N, C, ...].
Ints channels_to_front(int rank) {
  Ints order = all_axes(rank);
  std::rotate(order.begin() + 1, order.end() - 1, order.end());
  return order;
}

}  // namespace

std::string describe(const WindowAttributes& window) {
  return fmt::format("window={} stride={} dilation={} before={} after={} groups={}{}", window.window, window.stride,
                     window.dilation, window.before, window.after, window.groups,
                     window.channels_last ? " channels_last" : "");
}

Ints per_axis(const Ints& given, int count, int64_t absent, std::string_view role, const Check& check) {
  check(given.size() <= 1 || given.size() == count, "{} {} does not fit {} spatial axes", role, given, count);
  for (const int64_t entry : given)
    check(entry > -kMostExtent && entry < kMostExtent, "{} {} is too large", role, given);
  return given.size() == count ? given : Ints(count, given.empty() ? absent : given[0]);
}

WindowAttributes make_window(const Ints& window, const Ints& stride, const Ints& padding, const Ints& dilation,
                             const Check& check) {
  const int count = static_cast<int>(window.size());
  const bool is_uneven = padding.size() == 2 * window.size();
  const auto side = [&](int first) {
    const Ints given = is_uneven ? Ints(padding.begin() + first, padding.begin() + first + count) : padding;
    return per_axis(given, count, 0, "padding", check);
  };
  WindowAttributes result{per_axis(window, count, 1, "window", check), per_axis(stride, count, 1, "stride", check),
                          per_axis(dilation, count, 1, "dilation", check), side(0), side(count)};
  for (int axis = 0; axis < count; ++axis) {
    check(window[axis] > 0 && result.stride[axis] > 0 && result.dilation[axis] > 0,
          "window {}, stride {} and dilation {} must be positive", window, result.stride, result.dilation);
  }
  return result;
}

int64_t reach(const WindowAttributes& window, int axis) {
  return (window.window[axis] - 1) * window.dilation[axis] + 1;
}

Shape slide(const WindowAttributes& window, const Shape& input, const Check& check) {
  check(window.spatial_rank() >= 1 && window.spatial_rank() <= 3 && input.rank() == window.spatial_rank() + 2,
        "window {} does not fit the spatial axes of {}", window.window, input);
  Ints sizes = input.to_vector();
  for (int axis = 0; axis < window.spatial_rank(); ++axis) {
    int64_t& size = sizes[window.first_spatial_axis() + axis];
    const int64_t room = size + window.before[axis] + window.after[axis] - reach(window, axis);
    check(room >= 0, "window {} with dilation {} is larger than the padded input {}", window.window, window.dilation,
          input);
    size = room / window.stride[axis] + 1;
  }
  return sizes;
}

Shape spatial_shape(const WindowAttributes& window, const Shape& shape) {
  return std::span(shape.begin() + window.first_spatial_axis(), window.spatial_rank());
}

std::vector<Run> runs_of(const WindowAttributes& window, const Shape& input, const Shape& output) {
  const Shape in = spatial_shape(window, input), out = spatial_shape(window, output);
  std::vector<Run> runs{{0, 0, 0, 1}};
  for (int axis = 0; axis < window.spatial_rank(); ++axis) {
    const int64_t stride = window.stride[axis];
    std::vector<Run> longer;
    for (const Run& outer : runs) {
      for (int64_t tap = 0; tap < window.window[axis]; ++tap) {
        const int64_t shift = tap * window.dilation[axis] - window.before[axis];
        const int64_t first = shift >= 0 ? 0 : (stride - 1 - shift) / stride;
        const int64_t end = std::clamp<int64_t>((in[axis] - shift + stride - 1) / stride, 0, out[axis]);
        const int64_t count = axis + 1 == window.spatial_rank() ? end - first : 1;
        for (int64_t at = first; at < end; at += count) {
          longer.push_back({outer.tap * window.window[axis] + tap, outer.output * out[axis] + at,
                            outer.input * in[axis] + at * stride + shift, count});
        }
      }
    }
    runs = std::move(longer);
  }
  return runs;
}

std::vector<double> read_channels_first(const WindowAttributes& window, const Tensor& x) {
  return (window.channels_last ? transposed(x, channels_to_front(x.shape().rank())) : x).to_vector<double>();
}

Tensor store_channels_first(const WindowAttributes& window, const std::vector<double>& values, const TensorType& type) {
  if (!window.channels_last) return store(values, type);
  const Ints order = channels_to_front(type.shape.rank());
  Ints sizes;
  for (const int64_t axis : order) sizes.push_back(type.shape[axis]);
  return transposed(store(values, {sizes, type.dtype}), inverse_order(order));
}

}  // namespace cotan
