// The windowed reductions, and the pools that are made of them.
#include <utility>

#include "ops/family.h"
#include "ops/open_sizes.h"
#include "ops/window.h"

namespace cotan {
namespace {

Types infer_window_sum(const Node& node, const Types& operands, const Check& check) {
  check_count(operands, 1, check);
  check.is_float(operands[0]);
  return {{slide(attributes<WindowAttributes>(node), operands[0].shape, check), operands[0].dtype}};
}

Types infer_window_argmax(const Node& node, const Types& operands, const Check& check) {
  const Shape shape = infer_window_sum(node, operands, check)[0].shape;
  check(spatial_shape(attributes<WindowAttributes>(node), operands[0].shape).element_count() <= INT32_MAX,
        "positions in {} do not fit i32", operands[0].shape);
  return {{shape, DType::I32}};
}

/// Starts each output at `initial`, and calls `meet(output, plane, position)` for each input in its window, in order.
template <class Meet>
Tensor reduce_windows(const Node& node, const Tensor& operand, double initial, Meet meet) {
  const WindowAttributes& window = attributes<WindowAttributes>(node);
  const TensorType& type = node.results[0];
  const std::vector<double> x = read_channels_first(window, operand);
  std::vector<double> y(type.shape.element_count(), initial);
  const int64_t x_area = spatial_shape(window, operand.shape()).element_count();
  const int64_t y_area = spatial_shape(window, type.shape).element_count();
  const std::vector<Run> runs = runs_of(window, operand.shape(), type.shape);
  for (int64_t plane = 0; plane < std::ssize(y) / y_area; ++plane) {
    for (const Run& run : runs) {
      for (int64_t i = 0; i < run.count; ++i) {
        meet(y[plane * y_area + run.output + i], x.data() + plane * x_area, run.input + i * window.stride.back());
      }
    }
  }
  return store_channels_first(window, y, type);
}

Tensor evaluate_window_sum(const Node& node, const Tensors& operands) {
  return reduce_windows(node, operands[0], 0, [](double& sum, const double* plane, int64_t at) { sum += plane[at]; });
}

Tensor evaluate_window_argmax(const Node& node, const Tensors& operands) {
  return reduce_windows(node, operands[0], -1, [](double& best, const double* plane, int64_t at) {
    if (best < 0 || plain::kIsAbove(plane[at], plane[static_cast<int64_t>(best)])) best = static_cast<double>(at);
  });
}

/// Spreads the cotangent out by the stride, and slides the same window over that.
Value transpose_window_sum(const Application& op, const Value& cotangent, size_t /*operand*/) {
  WindowAttributes window = op.attributes<WindowAttributes>();
  const Ints none(cotangent.rank());
  Ints interior = none, before = none, after = none;
  for (int i = 0; i < window.spatial_rank(); ++i) {
    const int axis = window.first_spatial_axis() + i;
    interior[axis] = window.stride[i] - 1;
    before[axis] = reach(window, i) - 1 - window.before[i];
    after[axis] = op[0].shape()[axis] + window.before[i] - ((cotangent.shape()[axis] - 1) * window.stride[i] + 1);
    window.stride[i] = 1;
    window.before[i] = window.after[i] = 0;
  }
  const Value spread = emit(OpKind::Pad, {cotangent}, make_attributes(PadAttributes{none, none, interior, 0.0}));
  return emit(OpKind::WindowSum, {pad(spread, before, after)}, make_attributes(window));
}

Values batch_pool(const Application& op, const Mapped& mapped, int64_t size) {
  return batch_into_samples(op, mapped, size, mapped.size());
}

/// `x` with its spatial axes as one.
Value flatten_space(const Value& x, const WindowAttributes& window) {
  const int64_t channels = x.shape()[window.channel_axis()], area = spatial_shape(window, x.shape()).element_count();
  return reshape_to(x,
                    window.channels_last ? Shape{x.shape()[0], area, channels} : Shape{x.shape()[0], channels, area});
}

Types infer_maxpool(const Node& node, const Types& operands, const Check& check) {
  const TensorType positions = infer_window_argmax(node, operands, check)[0];
  return {{positions.shape, operands[0].dtype}, positions};
}

Values decompose_maxpool(const Application& op) {
  const WindowAttributes& window = op.attributes<WindowAttributes>();
  const Value positions = emit(OpKind::WindowArgMax, op.operands, op.node.attributes);
  const Value y =
      gather_along(flatten_space(op[0], window), flatten_space(positions, window), window.first_spatial_axis());
  return {reshape_like(y, positions), positions};
}

Types infer_maxpool_backward(const Node& node, const Types& operands, const Check& check) {
  check_count(operands, 2, check);
  const TensorType x{stated_type(node, check).shape, operands[1].dtype};
  const Types forward = infer_maxpool(node, {x}, check);
  check.has_type(operands[0], forward[1], "positions");
  check.has_type(operands[1], forward[0], "dy");
  return {x};
}

Values decompose_maxpool_backward(const Application& op) {
  const WindowAttributes& window = op.attributes<WindowAttributes>();
  const Value dx = scatter_along(flatten_space(zeros(op.graph, op.type()), window), flatten_space(op[0], window),
                                 flatten_space(op[1], window), window.first_spatial_axis(), ScatterMode::Add);
  return {reshape_to(dx, op.type().shape)};
}

/// A pool's window, and for each spatial axis the number of positions that each output counts.
struct Pool {
  WindowAttributes window;
  std::vector<Ints> counts;
};

Pool make_pool(const Value& x, const PoolOptions& options, bool counts_padding, const Check& check) {
  check(x.rank() >= 3 && x.rank() <= 5, "needs an input of rank 3 to 5, but was given {}", x.shape());
  check(!options.window.empty(), "needs a window");
  const Ints sizes = per_axis(options.window, x.rank() - 2, 1, "window", check);
  Pool pool{
      make_window(sizes, options.stride.empty() ? sizes : options.stride, options.padding, options.dilation, check)};
  WindowAttributes& window = pool.window;

  for (int axis = 0; axis < window.spatial_rank(); ++axis) {
    const int64_t size = x.shape()[axis + 2], stride = window.stride[axis], before = window.before[axis];
    check(before >= 0 && window.after[axis] >= 0, "padding {} is negative", options.padding);
    const int64_t low = counts_padding ? -before : 0, high = size + (counts_padding ? window.after[axis] : 0);
    const int64_t room = size + before + window.after[axis] - reach(window, axis);
    const int64_t overhang = (stride - room % stride) % stride;
    if (options.ceil_mode && room > -stride && room + overhang < size + before) window.after[axis] += overhang;

    check_table("a pool", static_cast<double>(room) / stride + 1);
    Ints& counts = pool.counts.emplace_back();
    for (int64_t start = -before; start + reach(window, axis) <= size + window.after[axis]; start += stride) {
      const int64_t step = window.dilation[axis];
      const int64_t first = std::max<int64_t>(low - start + step - 1, 0) / step;
      counts.push_back(std::min(sizes[axis], std::max<int64_t>(high - start + step - 1, 0) / step) - first);
      check(counts.back() > 0, "with padding {}, a window of {} holds none of the input", options.padding, sizes);
    }
  }
  return pool;
}

/// The product of a pool's counts, in a form that a saved model can compute at other sizes.
Value counted_in_graph(const Value& x, const PoolOptions& options, WindowAttributes window) {
  const DType dtype = accumulator_type(x.dtype());
  const bool skips_padding = !options.count_padding && std::ranges::any_of(options.padding, std::identity());
  if (!skips_padding && !options.ceil_mode) return x.graph().full({}, Shape(window.window).element_count(), dtype);
  Ints sizes = x.shape().with(0, 1).with(1, 1).to_vector();
  const WindowAttributes asked = make_window(window.window, {}, options.padding, {}, Check("avgpool", x));
  for (int axis = 0; options.count_padding && axis < window.spatial_rank(); ++axis) {
    sizes[axis + 2] += std::exchange(window.before[axis], 0) + asked.after[axis];
    window.after[axis] -= asked.after[axis];
  }
  return emit(OpKind::WindowSum, {x.graph().full(sizes, 1, dtype)}, make_attributes(window));
}

Values emit_maxpool(const Value& x, const PoolOptions& options) {
  return emit_all(OpKind::MaxPool, {x}, make_attributes(make_pool(x, options, false, Check("maxpool", x)).window));
}

Value image(std::string_view op, const Value& x) {
  Check(op, x)(x.rank() == 4, "needs an input of [N,C,H,W], but was given {}", x.shape());
  return x;
}

Values maxpool_cotangents(const Application& op, const Value& cotangent) {
  return emit_all(OpKind::MaxPoolBackward, {op.results[1], cotangent}, op.node.attributes, {op[0].type()});
}

}  // namespace

Ops pooling_ops() {
  return {
      {.kind = OpKind::WindowSum,
       .name = "window_sum",
       .infer = infer_window_sum,
       .evaluate = evaluate_window_sum,
       .jvp = linear_jvp,
       .transpose = transpose_window_sum,
       .batch = batch_pool},
      {.kind = OpKind::WindowArgMax,
       .name = "window_argmax",
       .infer = infer_window_argmax,
       .evaluate = evaluate_window_argmax,
       .jvp = zero_jvp,
       .batch = batch_pool},
      {.kind = OpKind::MaxPool,
       .name = "maxpool",
       .infer = infer_maxpool,
       .decompose = decompose_maxpool,
       .backward = maxpool_cotangents,
       .batch = batch_pool},
      {.kind = OpKind::MaxPoolBackward,
       .name = "maxpool_backward",
       .is_backward = true,
       .infer = infer_maxpool_backward,
       .decompose = decompose_maxpool_backward,
       .batch = batch_pool},
  };
}

Value maxpool(const Value& x, const PoolOptions& options) { return emit_maxpool(x, options)[0]; }
Value maxpool_indices(const Value& x, const PoolOptions& options) { return emit_maxpool(x, options)[1]; }
Value maxpool2d(const Value& x, const PoolOptions& options) { return maxpool(image("maxpool2d", x), options); }
Value avgpool2d(const Value& x, const PoolOptions& options) { return avgpool(image("avgpool2d", x), options); }

Value maxpool2d_backward(const Value& x, const Value& dy, const PoolOptions& options) {
  const Values forward = emit_maxpool(image("maxpool2d_backward", x), options);
  Check("maxpool2d_backward", dy).has_type(dy.type(), forward[0].type(), "dy");
  return maxpool_cotangents({x.graph(), forward[0].node(), {x}, forward}, dy)[0];
}

Value avgpool(const Value& x, const PoolOptions& options) {
  const Pool pool = make_pool(x, options, options.count_padding, Check("avgpool", x));
  const Value total = emit(OpKind::WindowSum, {widen(x)}, make_attributes(pool.window));
  if (sizes_are_open()) return cast(total / counted_in_graph(x, options, pool.window), x.dtype());
  Value divisor = x.graph().full({}, 1, total.dtype());
  for (int axis = 0; axis < pool.window.spatial_rank(); ++axis) {
    const Tensor counts(pool.counts[axis], {std::ssize(pool.counts[axis])});
    divisor = divisor * along_axis(x.graph().constant(counts.cast(total.dtype())), axis + 2, x.rank());
  }
  return cast(total / divisor, x.dtype());
}

}  // namespace cotan
