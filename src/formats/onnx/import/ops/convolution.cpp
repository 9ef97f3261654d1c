// Importers for convolutions, pools and their inverses.
#include "formats/onnx/import/ops/windows.h"
#include "ir/elements.h"

namespace cotan::onnx {
namespace {

enum class AutoPad { NotSet, Valid, SameUpper, SameLower };

AutoPad auto_pad(const Call& op) {
  if (op.text("auto_pad", "").empty()) return AutoPad::NotSet;
  return static_cast<AutoPad>(op.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"}));
}

Ints checked_list(const Call& op, std::string_view name, const Ints& values, size_t count, int64_t lowest) {
  op.check(values.size() == count, "{} is {}, but must have {} entries", name, values, count);
  for (const int64_t value : values) op.check(value >= lowest && value <= INT32_MAX, "{} is {}", name, values);
  return values;
}

/// An attribute whose default is its lowest value.
Ints list(const Call& op, std::string_view name, size_t count, int64_t lowest) {
  return op.ints(name).empty() ? Ints(count, lowest) : checked_list(op, name, op.ints(name), count, lowest);
}

/// An odd unit of padding goes after the data under SAME_UPPER, and otherwise before it.
void share_padding(Window& window, size_t axis, int64_t total, AutoPad mode) {
  const int64_t half = total >> 1;  // rounds down where a transposed convolution's total is negative
  window.padding[axis] = mode == AutoPad::SameUpper ? half : total - half;
  window.padding[window.rank() + axis] = total - window.padding[axis];
}

Value transposed_convolution(const Call& op) {
  const Ints input = spatial_sizes(op, op[0].shape());
  Window window = read_window(op, kernel_sizes(op, op[1]), input);
  const size_t rank = window.rank();
  const Ints extra = list(op, "output_padding", rank, 0);
  Ints wanted = op.ints("output_shape");
  if (wanted.size() == rank + 2) wanted.erase(wanted.begin(), wanted.begin() + 2);
  if (!wanted.empty()) checked_list(op, "output_shape", wanted, rank, 0);

  // What the op's own padding cannot crop is added afterwards.
  Ints before(rank + 2), after(rank + 2), output_padding(rank);
  for (size_t i = 0; i < rank; ++i) {
    const int64_t full = (input[i] - 1) * window.stride[i] + window.extent(i) + extra[i];
    if (!wanted.empty()) {
      share_padding(window, i, full - wanted[i], full < wanted[i] ? AutoPad::SameLower : auto_pad(op));
    } else if (auto_pad(op) >= AutoPad::SameUpper) {
      share_padding(window, i, full - input[i] * window.stride[i], auto_pad(op));
    }
    before[i + 2] = std::max<int64_t>(-window.padding[i], 0);
    window.padding[i] += before[i + 2];
    const int64_t crop = window.padding[rank + i] - extra[i];
    window.padding[rank + i] = std::max<int64_t>(crop, 0);
    output_padding[i] = std::clamp<int64_t>(-crop, 0, window.stride[i] - 1);
    after[i + 2] = std::max<int64_t>(-crop, 0) - output_padding[i];
  }
  const ConvTransposeOptions options{window.stride, window.padding, output_padding, window.dilation,
                                     op.integer("group", 1)};
  if (before == Ints(rank + 2) && after == before) return conv_transpose(op[0], op[1], op.optional(2), options);
  const Value y = pad(conv_transpose(op[0], op[1], options), before, after);
  return op.has_input(2) ? y + along_axis(op.of_rank(2, 1), 1, y.rank()) : y;
}

/// A depthwise convolution that looks only backwards, and hands on the samples that its next call will need.
Values causal_convolution(const Call& op) {
  const Value &x = op.of_rank(0, 3), &w = op.of_rank(1, 3);
  const Ints dilation = checked_list(op, "dilation", {op.integer("dilation", 1)}, 1, 1);
  const Shape history = x.shape().with(2, (w.shape()[2] - 1) * dilation[0]);
  const Value past = op.has_input(3) ? op[3] : op.graph.full(history, 0, x.dtype());
  op.check.has_type(past.type(), {history, x.dtype()}, "its past state");
  const Value all = concat({past, x}, 2), state = slice(all, 2, {x.shape()[2]});
  const bool is_plain = op.choice("activation", {"none", "silu", "swish"}) == 0;
  if (x.shape()[2] == 0) return {x, state};
  const Value y = conv(all, w, op.optional(2), {.dilation = dilation, .groups = x.shape()[1]});
  return {is_plain ? y : silu(y), state};
}

Values max_pool(const Call& op) {
  const PoolOptions options = pool_options(op);
  const Value x = is_float(op[0].dtype()) ? op[0] : cast(op[0], DType::F32);
  const Value y = cast(maxpool(x, options), op[0].dtype());
  if (!op.wants_output(1)) return {y};

  const Ints sizes = spatial_sizes(op, x.shape()), strides = strides_of(sizes);
  Value positions = cast(maxpool_indices(x, options), DType::I64);
  if (op.flag("storage_order")) {
    Value column_major = full_like(positions, 0);
    for (int64_t i = std::ssize(sizes) - 1; i >= 0; --i) {
      column_major = column_major * sizes[i] + remainder(positions / strides[i], sizes[i]);
    }
    positions = column_major;
  }
  const Value planes = op.graph.iota(y.shape(), 0) * x.shape()[1] + op.graph.iota(y.shape(), 1);
  return {y, planes * Shape(sizes).element_count() + positions};
}

Value lp_pool(const Call& op) {
  const int64_t p = op.integer("p", 2);
  const PoolOptions options = pool_options(op);
  // Explicit zeros make every window whole, so that an average is a sum over a known count.
  const Value x = widen(op[0]);
  const Shape pooled = avgpool(x, options).shape();
  const size_t rank = options.window.size();
  Ints before(rank + 2), after(rank + 2);
  for (size_t i = 0; i < rank; ++i) {
    before[i + 2] = options.padding[i];
    const int64_t reach = (pooled[i + 2] - 1) * options.stride[i] + (options.window[i] - 1) * options.dilation[i] + 1;
    after[i + 2] = reach - before[i + 2] - x.shape()[i + 2];
  }
  const Value powers = pad(pow(abs(x), p), before, after);
  const Value means =
      avgpool(powers, {.window = options.window, .stride = options.stride, .dilation = options.dilation});
  return cast(pow(means * Shape(options.window).element_count(), 1.0 / p), op[0].dtype());
}

Value global_lp_pool(const Call& op) {
  const int64_t p = op.integer("p", 2);
  return cast(pow(sum(pow(abs(widen(op[0])), p), spatial_axes(op), {.keep_dims = true}), 1.0 / p), op[0].dtype());
}

Value max_unpool(const Call& op) {
  const Value& x = op[0];
  const Ints input = spatial_sizes(op, x.shape());
  const Window window = read_window(op, op.ints("kernel_shape"), input);
  Ints sizes = {x.shape()[0], x.shape()[1]};
  for (size_t i = 0; i < window.rank(); ++i) {
    sizes.push_back((input[i] - 1) * window.stride[i] + window.size[i] - window.padding[i] -
                    window.padding[window.rank() + i]);
  }
  if (op.has_input(2)) sizes = checked_list(op, "output_shape", op.known_ints(2), sizes.size(), 0);
  const Value empty = op.graph.full({Shape(sizes).element_count()}, 0, x.dtype());
  return reshape(scatter_along(empty, reshape(op[1], {-1}), reshape(x, {-1}), 0), sizes);
}

/// Adds each column's block into the padded image, and crops that.
Value columns_to_image(const Call& op) {
  const Shape& columns = op.of_rank(0, 3).shape();
  const Ints image = op.known_ints(1);
  const Window window = read_window(op, op.known_ints(2), checked_list(op, "image_shape", image, image.size(), 0));
  const int rank = std::ssize(image);
  Ints padded, before(2), after(2), block_sizes = window.size;
  for (int i = 0; i < rank; ++i) {
    padded.push_back(image[i] + window.padding[i] + window.padding[rank + i]);
    before.push_back(-window.padding[i]);
    after.push_back(-window.padding[rank + i]);
    block_sizes.push_back(window.positions(i, image[i]));
  }
  const Ints strides = strides_of(padded);
  Value targets = op.graph.full({1, 1}, 0, DType::I64);  // [place in the block, block]
  for (int i = 0; i < rank; ++i) {
    const Shape grid = {window.size[i], block_sizes[rank + i]};
    const Value offsets =
        (op.graph.iota(grid, 0) * window.dilation[i] + op.graph.iota(grid, 1) * window.stride[i]) * strides[i];
    targets = unsqueeze(targets, {1, 3}) + unsqueeze(offsets, {0, 2});
    targets = reshape(targets, {targets.shape()[0] * grid[0], -1});
  }
  op.check(targets.shape()[1] == columns[2], "{} does not have the {} blocks of the image", columns,
           targets.shape()[1]);
  const int64_t channels = columns[1] / targets.shape()[0], count = targets.shape().element_count();
  const Value empty = op.graph.full({columns[0], channels, Shape(padded).element_count()}, 0, op[0].dtype());
  const Value sums = scatter_along(empty, reshape(targets, {1, 1, count}),
                                   reshape(op[0], {columns[0], channels, count}), 2, ScatterMode::Add);
  padded.insert(padded.begin(), {columns[0], channels});
  return pad(reshape(sums, padded), before, after);
}

constexpr Importer kImporters[] = {
    {"AveragePool", [](const Call& op) { return avgpool(op[0], pool_options(op)); }, "x",
     "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides"},
    {"CausalConvWithState", causal_convolution, "x w bias past", "activation dilation"},
    {"Col2Im", columns_to_image, "x image_shape block_shape", "dilations pads strides"},
    {"Conv", [](const Call& op) { return conv(op[0], op[1], op.optional(2), conv_options(op, op[0], op[1])); },
     "x w bias", kConvAttributes},
    {"ConvTranspose", transposed_convolution, "x w bias",
     "auto_pad dilations group kernel_shape output_padding output_shape pads strides"},
    {"GlobalAveragePool", [](const Call& op) { return mean(op[0], spatial_axes(op), {.keep_dims = true}); }},
    {"GlobalLpPool", global_lp_pool, "x", "p"},
    {"GlobalMaxPool", [](const Call& op) { return reduce_max(op[0], spatial_axes(op), {.keep_dims = true}); }},
    {"LpPool", lp_pool, "x", "auto_pad ceil_mode dilations kernel_shape p pads strides"},
    {"MaxPool", max_pool, "x", "auto_pad ceil_mode dilations kernel_shape pads storage_order strides"},
    {"MaxUnpool", max_unpool, "x indices output_shape", "kernel_shape pads strides"},
};

}  // namespace

Ints spatial_sizes(const Call& op, const Shape& shape) {
  op.check(shape.rank() >= 2, "{} has no batch and channel axes", shape);
  return {shape.begin() + 2, shape.end()};
}

Ints spatial_axes(const Call& op) {
  Ints axes = all_axes(std::ssize(spatial_sizes(op, op[0].shape())) + 2);
  axes.erase(axes.begin(), axes.begin() + 2);
  return axes;
}

Ints kernel_sizes(const Call& op, const Value& weights) {
  Ints sizes = spatial_sizes(op, weights.shape());
  const Ints stated = op.ints("kernel_shape");
  op.check(stated.empty() || stated == sizes, "kernel_shape is {}, but the weights are {}", stated, weights.shape());
  return sizes;
}

Window read_window(const Call& op, const Ints& size, const Ints& input) {
  const size_t rank = input.size();
  Window window{checked_list(op, "the window", size, rank, 1), list(op, "strides", rank, 1),
                list(op, "dilations", rank, 1), list(op, "pads", 2 * rank, 0)};
  const AutoPad mode = auto_pad(op);
  if (mode == AutoPad::Valid) window.padding.assign(2 * rank, 0);
  for (size_t i = 0; i < rank && mode >= AutoPad::SameUpper; ++i) {
    const int64_t last_start = (input[i] - 1) / window.stride[i] * window.stride[i];
    share_padding(window, i, std::max<int64_t>(last_start + window.extent(i) - input[i], 0), mode);
  }
  return window;
}

ConvOptions conv_options(const Call& op, const Value& x, const Value& weights) {
  op.check(x.rank() == weights.rank(), "the input {} and the weights {} differ in rank", x.shape(), weights.shape());
  const Window window = read_window(op, kernel_sizes(op, weights), spatial_sizes(op, x.shape()));
  return {window.stride, window.padding, window.dilation, op.integer("group", 1)};
}

PoolOptions pool_options(const Call& op) {
  const Window window = read_window(op, op.ints("kernel_shape"), spatial_sizes(op, op[0].shape()));
  // Automatic padding already settles the output's size.
  const bool ceil_mode = op.flag("ceil_mode") && auto_pad(op) < AutoPad::SameUpper;
  return {window.size, window.stride, window.padding, window.dilation, ceil_mode, op.flag("count_include_pad")};
}

Importers convolution_importers() { return kImporters; }

}  // namespace cotan::onnx
