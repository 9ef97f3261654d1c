// Writes convolutions, their two adjoints, and pools.
#include "formats/onnx/export/standard_ops.h"
#include "ops/building.h"

namespace cotan::onnx {
namespace {

Ints joined(Ints first, const Ints& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

const WindowAttributes& window_of(const Export& op) { return op.attributes<WindowAttributes>(); }

/// Pads or crops the spatial axes with zeros.
std::string pad_space(const Export& op, const std::string& x, const Ints& before, const Ints& after) {
  const Ints pads = joined(joined({0, 0}, before), joined({0, 0}, after));
  return pads == Ints(pads.size()) ? x : op.out.add("Pad", {x, op.out.integers(pads)});
}

/// Takes the result's own spatial sizes, from `starts` on.
std::string crop_space(const Export& op, const std::string& x, const Ints& starts) {
  Ints axes;
  std::vector<Series> firsts, counts;
  for (size_t i = 0; i < starts.size(); ++i) {
    axes.push_back(i + 2);
    firsts.emplace_back(op.value.size(), starts[i]);
    counts.push_back(series_of(shapes_of(op.value), i + 2));
  }
  return write_slice(op, x, axes, firsts, counts, Ints(axes.size(), 1));
}

std::string convolve(const Export& op, std::string x, const std::string& w, const Ints& stride, const Ints& dilation) {
  const WindowAttributes& window = window_of(op);
  AttributeList attributes = {list_attribute("strides", stride), list_attribute("dilations", dilation),
                              integer_attribute("group", window.groups)};
  if (const Ints pads = joined(window.before, window.after); *std::min_element(pads.begin(), pads.end()) >= 0) {
    attributes.push_back(list_attribute("pads", pads));
  } else {
    x = pad_space(op, x, window.before, window.after);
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
  Ints before, after, starts;
  for (int i = 0; i < window.spatial_rank(); ++i) {
    before.push_back(std::max<int64_t>(-window.before[i], 0));
    after.push_back(std::max<int64_t>(window.stride[i] - 1 - window.after[i], 0));
    starts.push_back(std::max<int64_t>(window.before[i], 0));
  }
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
  return crop_space(op, permute(products, rank, {1, 0}), Ints(window.spatial_rank()));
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
      op.out.add("AveragePool", {pad_space(op, op.full(0), window.before, window.after)}, attributes);
  return op.out.add("Mul", {means, op.out.scalar(Shape(window.window).element_count(), op.value[0].dtype())});
}

std::string max_pool(const Export& op) {
  const WindowAttributes& window = window_of(op);
  AttributeList attributes = pool_attributes(op, 10, "MaxPool");
  attributes.push_back(list_attribute("pads", joined(window.before, window.after)));
  if (is_float(op.value[0].dtype())) return op.out.add("MaxPool", {op.full(0)}, attributes);
  // The standard counts positions in the whole tensor, and cotan in each channel.
  const std::string positions = op.out.add("MaxPool", {op.full(0)}, attributes, 2);
  Series area;
  for (const Shape& shape : op.operand_shapes(0)) area.push_back(shape.with(0, 1).with(1, 1).element_count());
  return op.out.cast(op.out.add("Mod", {positions, op.sizes.integer(area)}), DType::I32);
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
