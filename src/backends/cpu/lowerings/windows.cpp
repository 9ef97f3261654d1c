// Convolutions and pools as calls of their kernels.
#include "backends/cpu/lowerings/windows.h"

#include <numeric>

#include "backends/cpu/kernels/planar_convolution.h"
#include "backends/cpu/kernels/pooling.h"
#include "compiler/widened.h"

namespace cotan::cpu {
namespace {

bool takes_window(const Node& node, const Types& operands) {
  return takes_floats(node, operands) && attributes<WindowAttributes>(node).spatial_rank() <= 3;
}

/// The input gradient is planned for each phase of the stride.
bool takes_phases(const Node& node, const Types& operands) {
  constexpr double kMostPhases = 1 << 16;
  const Ints& strides = attributes<WindowAttributes>(node).stride;
  return takes_window(node, operands) &&
         std::accumulate(strides.begin(), strides.end(), 1.0, std::multiplies<double>()) <= kMostPhases;
}

bool is_planar(const Node& node) { return !attributes<WindowAttributes>(node).channels_last; }

bool is_forward(const Node& node) { return node.kind == OpKind::Conv; }
ConvolutionPass pass_of(const Node& node) {
  return is_forward(node) ? ConvolutionPass::Forward : ConvolutionPass::InputGradient;
}

/// `source` is the shape of the node's first operand.
ConvolutionShape shape_of(const Node& node, const Shape& source) {
  return is_forward(node) ? convolution_of(node, source, result_shape(node))
                          : convolution_of(node, result_shape(node), source);
}

Routine convolution_routine(OpKind kind, const Convolution& plan) {
  return {fmt::format("{} ({})", op_of(kind).name, plan.algorithm()), plan.scratch_bytes(),
          [plan](const Invocation& run) {
            plan.run(run.operand(0), run.operand(1), run.result(), run.epilogue, run.scratch);
          }};
}

Routine lower_convolution(const Site& site) {
  const ConvolutionShape shape = shape_of(site.node, site.operands[0].shape);
  if (!is_planar(site.node))
    return convolution_routine(site.node.kind, {shape, pass_of(site.node), false, site.threads});
  const PlanarConvolution plan(shape, site.threads);
  return {"conv (planar)", plan.scratch_bytes(), [plan](const Invocation& run) {
            plan.run(run.operand(0), run.operand(1), run.result(), run.epilogue, run.scratch);
          }};
}

Lowering filter_packing(const Convolution& plan) {
  Routine routine{"pack filters", 0,
                  [plan](const Invocation& run) { plan.pack_weights(run.operands[0], run.result()); }};
  const auto unpack = [plan](const void* const* results, void* const* operands) {
    plan.unpack_weights(static_cast<const float*>(results[0]), operands[0]);
  };
  Lowering packing{.lower = [routine](const Site&) { return routine; }};
  if (plan.can_unpack()) packing.unpack = unpack;
  return packing;
}

Values pack_frozen_filters(const Application& op, const std::vector<bool>& frozen, int threads) {
  const auto is_empty = [](const Shape& shape) { return shape.element_count() == 0; };
  if (frozen[0] || !frozen[1] || is_planar(op.node) || is_empty(op[0].shape()) || is_empty(op.type().shape)) return {};
  const ConvolutionShape shape = shape_of(op.node, op[0].shape());
  const ConvolutionPass pass = pass_of(op.node);
  const Value weights = has_narrow_groups(shape, pass) ? op[1] : before_widening(op[1]);
  const Convolution plan(shape, pass, true, threads, weights.dtype());
  const Value packed = emit_packed_filters(op.node, plan, weights);
  const auto lower = [=, kind = op.node.kind, dtype = weights.dtype()](const Site& site) {
    ConvolutionShape placed = shape;
    placed.layout = layout_at(site);
    return convolution_routine(kind,
                               placed.layout == ImageLayout() ? plan : Convolution(placed, pass, true, threads, dtype));
  };
  Lowering lowering{
      .lower = lower, .takes_epilogue = true, .flops = op_of(op.node).flops(op.node, {op[0].type(), op[1].type()})};
  if (is_forward(op.node) && shape.window[1].input > 1) {
    lowering.reads_strided = is_first_layer(shape) ? reads_pitched_or_planar_image : reads_pitched_image;
    lowering.writes_pitched = true;
  }
  return emit_step(fmt::format("{} of {}", plan.algorithm(), packed.node().attributes->text), std::move(lowering),
                   {op[0], packed}, op.node.results);
}

Routine lower_weight_gradient(const Site& site) {
  const ConvolutionWeightGradient plan(convolution_of(site.node, site.operands[0].shape, site.operands[1].shape),
                                       site.threads);
  return {fmt::format("{} ({})", name_of(site), plan.algorithm()), plan.scratch_bytes(),
          [plan](const Invocation& run) { plan.run(run.operand(0), run.operand(1), run.result(), run.scratch); }};
}

Routine lower_pool(const Site& site) {
  const OpKind kind = site.node.kind;
  Shape x = site.operands[0].shape, y = result_shape(site.node);
  if (kind == OpKind::MaxPoolBackward) std::swap(x, y);
  const PoolShape shape{x[0], x[-1], window_of(site.node, x, y)};
  return {name_of(site), 0, [kind, shape, threads = site.threads](const Invocation& run) {
            if (kind == OpKind::WindowSum)
              window_sum(shape, run.operand(0), 1, run.result(), threads);
            else if (kind == OpKind::MaxPool)
              max_pool(shape, run.operand(0), run.result(), run.result<int32_t>(1), threads);
            else
              max_pool_backward(shape, run.operand(1), run.operand<int32_t>(0), run.result(), threads);
          }};
}

}  // namespace

std::optional<int64_t> pitch_of(const View& view) {
  const int64_t columns = view.shape[-1];
  if (view.is_contiguous()) return columns;
  const std::optional<View> matrix = reshaped(view, {view.shape.element_count() / columns, columns});
  if (!matrix || matrix->strides[1] != 1 || matrix->strides[0] < columns) return std::nullopt;
  return matrix->strides[0];
}

bool reads_pitched_image(const Node& /*node*/, size_t operand, const View& view) {
  return operand == 0 && pitch_of(view).has_value();
}

bool reads_pitched_or_planar_image(const Node& node, size_t operand, const View& view) {
  if (reads_pitched_image(node, operand, view)) return true;
  const int64_t images = view.shape[0], channels = view.shape[-1],
                pixels = view.shape.element_count() / images / channels;
  const std::optional<View> planes = reshaped(view, {images, pixels, channels});
  return operand == 0 && planes && planes->strides == Strides{images > 1 ? channels * pixels : 0, 1, pixels};
}

ImageLayout layout_at(const Site& site) {
  const View& x = site.operands[0];
  if (x.is_contiguous()) return {.y_pitch = site.result_pitch};
  const std::optional<int64_t> pitch = pitch_of(x);
  return {.x_pitch = pitch.value_or(0), .y_pitch = site.result_pitch, .x_is_planar = !pitch};
}

Value emit_packed_filters(const Node& node, const Convolution& plan, const Value& weights) {
  const std::string format = fmt::format("{} {} {}", op_of(node).name, plan.packed_form(), node.attributes->text);
  const auto elements = static_cast<int64_t>(plan.packed_floats() * sizeof(float) / size_of(weights.dtype()));
  return emit_packing(format, weights, elements, filter_packing(plan));
}

Window window_of(const Node& node, const Shape& input, const Shape& output) {
  const auto& along = attributes<WindowAttributes>(node);
  if (!along.channels_last && node.kind != OpKind::Conv)
    fail(ErrorKind::Internal, "{}: its kernel needs channels last", describe_node(node));
  const int first = along.first_spatial_axis();
  Window window;
  for (int axis = 0; axis < along.spatial_rank(); ++axis)
    window[window.size() - along.spatial_rank() + axis] = {input[first + axis],  output[first + axis],
                                                           along.window[axis],   along.stride[axis],
                                                           along.dilation[axis], along.before[axis]};
  return window;
}

ConvolutionShape convolution_of(const Node& node, const Shape& x, const Shape& y) {
  const auto& along = attributes<WindowAttributes>(node);
  return {x[0], x[along.channel_axis()], y[along.channel_axis()], along.groups, window_of(node, x, y)};
}

bool stays_channels_first(const Graph& graph) {
  return std::ranges::all_of(graph.nodes(), [&](const Node& node) {
    if (node.kind == OpKind::BatchNorm || node.kind == OpKind::BatchNormBackward) return false;
    const auto* along = find_attributes<WindowAttributes>(node);
    if (!along) return true;
    const ValueId x = node.operands[0];
    // A transposed image is most likely channels-last already.
    return node.kind == OpKind::Conv && along->spatial_rank() <= 2 && graph.nodes()[x.node].kind != OpKind::Transpose &&
           PlanarConvolution::suits(convolution_of(node, graph.type(x).shape, result_shape(node)));
  });
}

std::vector<Lowering> window_lowerings() {
  using enum OpKind;
  return {
      {.kind = Conv,
       .lower = lower_convolution,
       .accepts = takes_window,
       .takes_epilogue = true,
       .specialize = pack_frozen_filters},
      {.kind = ConvBackwardInput,
       .lower = lower_convolution,
       .accepts = takes_phases,
       .takes_epilogue = true,
       .specialize = pack_frozen_filters},
      {.kind = ConvBackwardWeight, .lower = lower_weight_gradient, .accepts = takes_window},
      {.kind = WindowSum, .lower = lower_pool, .accepts = takes_window},
      {.kind = MaxPool, .lower = lower_pool, .accepts = takes_window, .optional_results = 0b10},
      {.kind = MaxPoolBackward, .lower = lower_pool, .accepts = takes_window},
  };
}

}  // namespace cotan::cpu
