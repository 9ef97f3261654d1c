// Writes convolutions, their two adjoints, and pools.
#include "formats/onnx/export/standard_ops.h"
#include "ops/bodies.h"
#include "ops/building.h"

namespace cotan::onnx {
namespace {

/// Only the padding may differ between the samples, as it does where it is made to suit a stride.
const WindowAttributes& window_of(const Export& op) {
  const auto unpadded = [](const Value& value) {
    WindowAttributes window = attributes<WindowAttributes>(value.node());
    window.before = window.after = {};
    return describe(window);
  };
  require_alike(op.value, [&](const Value& each) { return unpadded(each) == unpadded(op.value[0]); });
  return attributes<WindowAttributes>(op.node());
}

/// A number for each spatial axis, from each sample's window.
using PerAxis = std::vector<Series>;
PerAxis per_axis(const Export& op, const std::function<int64_t(const WindowAttributes&, int)>& read) {
  PerAxis numbers;
  for (int axis = 0; axis < op.value[0].rank() - 2; ++axis)
    numbers.push_back(
        op.series([&](const Value& value) { return read(attributes<WindowAttributes>(value.node()), axis); }));
  return numbers;
}
PerAxis padding_before(const Export& op) {
  return per_axis(op, [](const WindowAttributes& window, int axis) { return window.before[axis]; });
}
PerAxis padding_after(const Export& op) {
  return per_axis(op, [](const WindowAttributes& window, int axis) { return window.after[axis]; });
}

bool is_fixed(const PerAxis& numbers) { return std::ranges::all_of(numbers, is_constant<int64_t>); }
Ints greatest(const PerAxis& numbers) {
  Ints values;
  for (const Series& series : numbers) values.push_back(std::ranges::max(series));
  return values;
}

/// Pads or crops the spatial axes with zeros.
std::string pad_space(const Export& op, const std::string& x, const PerAxis& before, const PerAxis& after) {
  const PerAxis none(2, Series{0}), pads = joined(joined(none, before), joined(none, after));
  return is_fixed(pads) && greatest(pads) == Ints(pads.size()) ? x : op.out.add("Pad", {x, op.sizes.integers(pads)});
}

/// Takes the result's own spatial sizes, from `starts` on.
std::string crop_space(const Export& op, const std::string& x, PerAxis starts = {}) {
  starts.resize(op.value[0].rank() - 2, Series(op.value.size()));
  Ints axes;
  PerAxis ends = starts;
  for (size_t i = 0; i < starts.size(); ++i) {
    axes.push_back(i + 2);
    for (size_t sample = 0; sample < op.value.size(); ++sample) ends[i][sample] += op.value[sample].shape()[i + 2];
  }
  return write_slice(op, x, axes, starts, ends, Ints(axes.size(), 1));
}

std::string convolve(const Export& op, std::string x, const std::string& w, const Ints& stride, const Ints& dilation) {
  const WindowAttributes& window = window_of(op);
  AttributeList attributes = {list_attribute("strides", stride), list_attribute("dilations", dilation),
                              integer_attribute("group", window.groups)};
  const PerAxis before = padding_before(op), after = padding_after(op), pads = joined(before, after);
  if (is_fixed(pads) && std::ranges::min(greatest(pads)) >= 0) {
    attributes.push_back(list_attribute("pads", greatest(pads)));
  } else {
    x = pad_space(op, x, before, after);
  }
  return op.out.add("Conv", {x, w}, attributes);
}

/// The whole transposed convolution, with zeros for the inputs that no window reached, less the padding.
std::string input_gradient(const Export& op) {
  const WindowAttributes& window = window_of(op);
  const std::string whole =
      op.out.add("ConvTranspose", {op.full(0), op.full(1)},
                 {list_attribute("strides", window.stride), list_attribute("dilations", window.dilation),
                  integer_attribute("group", window.groups)});
  const auto positive = [&](int64_t (*read)(const WindowAttributes&, int)) {
    return per_axis(op, [&](const WindowAttributes& each, int axis) { return std::max<int64_t>(read(each, axis), 0); });
  };
  const PerAxis before = positive([](const WindowAttributes& each, int axis) { return -each.before[axis]; });
  const PerAxis after =
      positive([](const WindowAttributes& each, int i) { return each.stride[i] - 1 - each.after[i]; });
  const PerAxis starts = positive([](const WindowAttributes& each, int axis) { return each.before[axis]; });
  return crop_space(op, pad_space(op, whole, before, after), starts);
}

/// Convolves the input with the output's gradient, with batch and channels changing places.
std::string weight_gradient(const Export& op) {
  const WindowAttributes& window = window_of(op);
  const auto permute = [&](const std::string& x, int rank, std::initializer_list<int64_t> front) {
    Ints order = all_axes(rank);
    std::copy(front.begin(), front.end(), order.begin());
    return op.out.add("Transpose", {x}, {list_attribute("perm", order)});
  };
  const int rank = op.value[0].rank();
  const auto regroup = [&](const std::string& x, std::vector<Series> entries) {
    for (int axis = 2; axis < rank; ++axis) entries.push_back(series_of(op.operand_shapes(0), axis));
    return op.out.add("Reshape", {x, op.sizes.integers(entries)});
  };
  const Series channels = series_of(shapes_of(op.value), 1);
  const std::string x =
      window.groups == 1 ? permute(op.full(0), rank, {1, 0})
                         : regroup(permute(regroup(op.full(0), {{-1}, {window.groups}, channels}), rank + 1, {2, 1, 0}),
                                   {channels, {-1}});
  const std::string products = convolve(op, x, permute(op.full(1), rank, {1, 0}), window.dilation, window.stride);
  return crop_space(op, permute(products, rank, {1, 0}));
}

AttributeList pool_attributes(const Export& op, int64_t dilations_since, std::string_view op_type) {
  const WindowAttributes& window = window_of(op);
  AttributeList attributes = {list_attribute("kernel_shape", window.window), list_attribute("strides", window.stride)};
  if (window.dilation == Ints(window.spatial_rank(), 1)) return attributes;
  op.out.need_opset(dilations_since, op_type);
  attributes.push_back(list_attribute("dilations", window.dilation));
  return attributes;
}

std::string window_sum(const Export& op) {
  const WindowAttributes& window = window_of(op);
  AttributeList attributes = pool_attributes(op, 19, "AveragePool");
  attributes.push_back(integer_attribute("count_include_pad", 1));  // runtimes fold the Pad into the pool
  const std::string means =
      op.out.add("AveragePool", {pad_space(op, op.full(0), padding_before(op), padding_after(op))}, attributes);
  return op.out.add("Mul", {means, op.out.scalar(Shape(window.window).element_count(), op.value[0].dtype())});
}

std::string max_pool(const Export& op) {
  const WindowAttributes& window = window_of(op);
  AttributeList attributes = pool_attributes(op, 10, "MaxPool");
  require_alike(op.value, [&](const Value& each) {
    return cotan::attributes<WindowAttributes>(each.node()).before == window.before;
  });
  // With `ceil_mode` the padding after varies. The most that any size needs gives at worst a window too many.
  const PerAxis after = padding_after(op);
  attributes.push_back(list_attribute("pads", joined(window.before, greatest(after))));
  const bool fits = std::ranges::equal(greatest(after), window.window, std::less<>());  // as runtimes insist
  if (!fits && !is_fixed(after)) op.check_attributes_agree();
  const bool wants_positions = !is_float(op.value[0].dtype());
  const std::string whole = op.out.add("MaxPool", {op.full(0)}, attributes, wants_positions ? 2 : 1);
  std::string pooled = is_fixed(after) ? whole : crop_space(op, whole);
  if (!wants_positions) return pooled;
  // The standard counts positions in the whole tensor, and cotan in each channel.
  Series area;
  for (const Shape& shape : op.operand_shapes(0)) area.push_back(shape.with(0, 1).with(1, 1).element_count());
  return op.out.cast(op.out.add("Mod", {pooled, op.sizes.integer(area)}), DType::I32);
}

}  // namespace

Written write_window(const Export& op) {
  const WindowAttributes& window = window_of(op);
  if (window.channels_last) fail(ErrorKind::Unsupported, "the standard has no channels-last layout");
  switch (op.node().kind) {
    case OpKind::Conv: return op.result(convolve(op, op.full(0), op.full(1), window.stride, window.dilation));
    case OpKind::ConvBackwardInput: return op.result(input_gradient(op));
    case OpKind::ConvBackwardWeight: return op.result(weight_gradient(op));
    case OpKind::WindowSum: return op.result(window_sum(op));
    default: return op.result(max_pool(op));
  }
}

}  // namespace cotan::onnx
