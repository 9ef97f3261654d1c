// Convolution and its two adjoints. The three are one trilinear form, sum(conv(x, w) * y), solved for y, x or w.
#include "ir/bare.h"
#include "ops/family.h"
#include "ops/window.h"

namespace cotan {
namespace {

/// Anything about the three sides of the form.
template <class T>
struct Sides {
  T x, w, y;
};

template <class T>
Sides<T> sides_of(OpKind kind, const T& first, const T& second, const T& result) {
  if (kind == OpKind::Conv) return {first, second, result};
  return kind == OpKind::ConvBackwardInput ? Sides<T>{result, second, first} : Sides<T>{first, result, second};
}

Shape output_shape(const WindowAttributes& window, const Shape& x, const Shape& w, const Check& check) {
  const Shape slid = slide(window, x, check);
  const int64_t channels = x[window.channel_axis()], groups = window.groups;
  check(w.rank() == x.rank() && std::equal(w.begin() + 2, w.end(), window.window.begin()),
        "weights {} do not have the window {}", w, window.window);
  check(groups > 0 && channels % groups == 0 && w[0] % groups == 0 && w[1] == channels / groups,
        "weights {} do not fit the {} channels of {} in {} group(s)", w, channels, x, groups);
  return slid.with(window.channel_axis(), w[0]);
}

Types infer_convolution(const Node& node, const Types& operands, const Check& check) {
  check_count(operands, 2, check);
  check.is_float(operands[0]);
  const DType dtype = operands[0].dtype;
  check(dtype == operands[1].dtype, "types differ: {} and {}", operands[0], operands[1]);
  const WindowAttributes& window = attributes<WindowAttributes>(node);
  if (node.kind == OpKind::Conv) return {{output_shape(window, operands[0].shape, operands[1].shape, check), dtype}};

  const Shape& result = stated_type(node, check).shape;
  const auto [x, w, y] = sides_of(node.kind, operands[0].shape, operands[1].shape, result);
  check.has_type({y, dtype}, {output_shape(window, x, w, check), dtype}, "dy");
  return {{result, dtype}};
}

Tensor evaluate_convolution(const Node& node, const Tensors& operands) {
  const WindowAttributes& window = attributes<WindowAttributes>(node);
  const TensorType& type = node.results[0];
  const auto shapes = sides_of(node.kind, operands[0].shape(), operands[1].shape(), type.shape);
  const auto given = sides_of(node.kind, operands[0], operands[1], Tensor());
  const std::vector<double> blank(type.shape.element_count());
  std::vector<double> xs = given.x ? read_channels_first(window, given.x) : blank;
  std::vector<double> ws = given.w ? given.w.to_vector<double>() : blank;
  std::vector<double> ys = given.y ? read_channels_first(window, given.y) : blank;

  const std::vector<Run> runs = runs_of(window, shapes.x, shapes.y);
  const int64_t outputs = shapes.w[0], inputs = shapes.w[1], step = window.stride.back();
  const int64_t x_area = spatial_shape(window, shapes.x).element_count(), taps = Shape(window.window).element_count();
  const int64_t y_area = spatial_shape(window, shapes.y).element_count();
  const auto for_each_product = [&](auto accumulate) {
    for (int64_t plane = 0; plane < shapes.x[0] * outputs; ++plane) {
      const int64_t output = plane % outputs, group = plane / (outputs / window.groups);  // counted over all samples
      for (int64_t input = 0; input < inputs; ++input) {
        double* x = xs.data() + (group * inputs + input) * x_area;
        double* w = ws.data() + (output * inputs + input) * taps;
        double* y = ys.data() + plane * y_area;
        for (const Run& run : runs) {
          for (int64_t i = 0; i < run.count; ++i) accumulate(x[run.input + i * step], w[run.tap], y[run.output + i]);
        }
      }
    }
  };
  if (!given.y) for_each_product([](double x, double w, double& y) { y += x * w; });
  if (!given.x) for_each_product([](double& x, double w, double y) { x += w * y; });
  if (!given.w) for_each_product([](double x, double& w, double y) { w += x * y; });
  return given.w ? store_channels_first(window, given.y ? xs : ys, type) : store(ws, type);
}

/// Solves the form for the side that is null, whose type is given.
Value solve(const Sides<Value>& sides, const AttributesPtr& window, const TensorType& type) {
  if (!sides.y) return emit(OpKind::Conv, {sides.x, sides.w}, window);
  if (!sides.x) return emit(OpKind::ConvBackwardInput, {sides.y, sides.w}, window, {type});
  return emit(OpKind::ConvBackwardWeight, {sides.x, sides.y}, window, {type});
}

Value transpose_convolution(const Application& op, const Value& cotangent, size_t operand) {
  const auto sides = sides_of(op.node.kind, operand == 0 ? Value() : op[0], operand == 1 ? Value() : op[1], cotangent);
  return solve(sides, op.node.attributes, op[operand].type());
}

Values batch_convolution(const Application& op, const Mapped& mapped, int64_t size) {
  const bool gives_weights = op.node.kind == OpKind::ConvBackwardWeight;
  if (!gives_weights && !mapped[1]) return batch_into_samples(op, mapped, size, 1);

  // Each entry of the batch has its own weights, so it becomes a further set of groups.
  WindowAttributes window = op.attributes<WindowAttributes>();
  window.groups *= size;
  const int channels = window.channel_axis();
  auto sides = sides_of(op.node.kind, with_batch(op[0], mapped[0], size), with_batch(op[1], mapped[1], size), Value());
  if (sides.w) sides.w = merge_axes(sides.w, 0);
  for (Value* side : {&sides.x, &sides.y}) {
    if (*side) *side = merge_axes(move_axis(*side, 0, channels), channels);
  }
  const int axis = gives_weights ? 0 : channels;
  const Shape& shape = op.type().shape;
  const Value all = solve(sides, make_attributes(window), {shape.with(axis, size * shape[axis]), op.type().dtype});
  return {move_axis(split_axis(all, axis, size, shape[axis]), axis, 0)};
}

double convolution_flops(const Node& node, const Types& operands) {
  const auto [x, w, y] = sides_of(node.kind, operands[0].shape, operands[1].shape, node.results[0].shape);
  return 2.0 * y.element_count() * w.with(0, 1).element_count();
}

Op convolution(OpKind kind, std::string_view name) {
  return {.kind = kind,
          .name = name,
          .is_backward = kind != OpKind::Conv,
          .infer = infer_convolution,
          .evaluate = evaluate_convolution,
          .jvp = bilinear_jvp,
          .transpose = transpose_convolution,
          .batch = batch_convolution,
          .flops = convolution_flops};
}

WindowAttributes window_for(const Value& x, const Value& w, const ConvOptions& options, const Check& check) {
  check(x.rank() >= 3 && x.rank() <= 5 && w.rank() == x.rank(),
        "needs an input and weights of one rank, from 3 to 5, but was given {} and {}", x.shape(), w.shape());
  WindowAttributes window =
      make_window({w.shape().begin() + 2, w.shape().end()}, options.stride, options.padding, options.dilation, check);
  window.groups = options.groups;
  return window;
}

AttributesPtr window_2d(std::string_view op, const Value& x, const Value& w, const ConvOptions& options) {
  const Check check(op, x);
  check(x.rank() == 4, "needs an input of [N,C,H,W], but was given {}", x.shape());
  return make_attributes(window_for(x, w, options, check));
}

Value add_bias(const Value& y, const Value& bias, const Check& check) {
  if (!bias) return y;
  check.has_type(meet(bias, y.dtype(), "conv").type(), {{y.shape()[1]}, y.dtype()}, "the bias");
  return y + along_axis(bias, 1, y.rank());
}

}  // namespace

Ops convolution_ops() {
  return {
      convolution(OpKind::Conv, "conv"),
      convolution(OpKind::ConvBackwardInput, "conv_backward_input"),
      convolution(OpKind::ConvBackwardWeight, "conv_backward_weight"),
  };
}

Value conv(const Value& x, const Value& w, const Value& bias, const ConvOptions& options) {
  const Check check("conv", x);
  return add_bias(emit(OpKind::Conv, {x, w}, make_attributes(window_for(x, w, options, check))), bias, check);
}

Value conv2d(const Value& x, const Value& w, const Value& bias, const ConvOptions& options) {
  return add_bias(emit(OpKind::Conv, {x, w}, window_2d("conv2d", x, w, options)), bias, Check("conv2d", x));
}

Value conv(const Value& x, const Value& w, const ConvOptions& options) { return conv(x, w, Value(), options); }
Value conv2d(const Value& x, const Value& w, const ConvOptions& options) { return conv2d(x, w, Value(), options); }

Value conv2d_backward_input(const Value& x, const Value& w, const Value& dy, const ConvOptions& options) {
  return emit(OpKind::ConvBackwardInput, {dy, w}, window_2d("conv2d_backward_input", x, w, options), {x.type()});
}

Value conv2d_backward_weight(const Value& x, const Value& w, const Value& dy, const ConvOptions& options) {
  return emit(OpKind::ConvBackwardWeight, {x, dy}, window_2d("conv2d_backward_weight", x, w, options), {w.type()});
}

Value conv_transpose(const Value& x, const Value& w, const Value& bias, const ConvTransposeOptions& options) {
  const Check check("conv_transpose", x);
  WindowAttributes window =
      window_for(x, w, {options.stride, options.padding, options.dilation, options.groups}, check);
  check(options.groups > 0 && x.shape()[1] == w.shape()[0] && w.shape()[0] % options.groups == 0,
        "weights {} do not fit the channels of {} in {} group(s)", w.shape(), x.shape(), options.groups);
  const Ints extra = per_axis(options.output_padding, window.spatial_rank(), 0, "output padding", check);
  Ints sizes{x.shape()[0], w.shape()[1] * options.groups};
  for (int axis = 0; axis < window.spatial_rank(); ++axis) {
    const int64_t full = (x.shape()[axis + 2] - 1) * window.stride[axis] + reach(window, axis);
    sizes.push_back(full - window.before[axis] - window.after[axis] + extra[axis]);
    check(sizes.back() >= 0 && extra[axis] >= 0, "padding {} leaves nothing of the result", options.padding);
    if (extra[axis] >= window.stride[axis])
      window.after[axis] -= extra[axis];  // or the forward would fit a window more
  }
  return add_bias(emit(OpKind::ConvBackwardInput, {x, w}, make_attributes(window), {{sizes, x.dtype()}}), bias, check);
}

Value conv_transpose(const Value& x, const Value& w, const ConvTransposeOptions& options) {
  return conv_transpose(x, w, Value(), options);
}

}  // namespace cotan
