// Two rewrites that follow from a 1x1 convolution being a matrix product.
#include "backends/cpu/kernels/planar_convolution.h"
#include "backends/cpu/lowerings/layer_graph.h"
#include "backends/cpu/lowerings/layer_rewrites.h"
#include "ops/building.h"
#include "ops/rewrite.h"

namespace cotan::cpu {
namespace {

std::optional<ConvolutionShape> pointwise_at(const Graph& graph, const Node& node) {
  if (node.kind != OpKind::Conv || node.results[0].dtype != DType::F32) return std::nullopt;
  const Shape &x = graph.type(node.operands[0]).shape, &y = result_shape(node);
  if (x.rank() > 5 || x.element_count() == 0 || y.element_count() == 0) return std::nullopt;
  const ConvolutionShape shape = convolution_of(node, x, y);
  return is_pointwise(shape) ? std::optional(shape) : std::nullopt;
}

}  // namespace

Graph multiply_lone_pointwise(Graph graph) {
  const auto has_window = [](const Node& node) { return find_attributes<WindowAttributes>(node) != nullptr; };
  if (std::ranges::count_if(graph.nodes(), has_window) != 1) return graph;
  const Node& layer = *std::ranges::find_if(graph.nodes(), has_window);
  const std::optional<ConvolutionShape> shape = pointwise_at(graph, layer);
  // The product packs the image and reads the filters as they are, which suits it only if the image is the larger.
  if (!shape || output_pixels(shape->window) < shape->out_channels || PlanarConvolution::suits(*shape)) return graph;
  // A transposed image is most likely channels-last already.
  if (graph.nodes()[layer.operands[0].node].kind == OpKind::Transpose) return graph;
  return rewrite(graph, [&](const Application& op, size_t) -> Values {
    if (op.node.kind != OpKind::Conv) return {};
    const Value filters = reshape_to(op[1], {1, shape->out_channels, shape->in_channels});
    const Value planes = reshape_to(op[0], {shape->batch, shape->in_channels, output_pixels(shape->window)});
    const Value each = broadcast_to(filters, filters.shape().with(0, shape->batch));
    return {reshape_to(emit(OpKind::MatMul, {each, planes}), op.type().shape)};
  });
}

Graph pool_before_pointwise(Graph graph) {
  const auto shrinks_a_layer = [&](const Node& pool) {
    if (pool.kind != OpKind::WindowSum) return false;
    const Node& layer = graph.nodes()[pool.operands[0].node];
    const int64_t results = result_shape(pool).element_count();
    return pointwise_at(graph, layer) && results > 0 && 2 * results <= result_shape(layer).element_count();
  };
  if (std::ranges::none_of(graph.nodes(), shrinks_a_layer)) return graph;
  const ValueMap<int> uses = count_uses(graph);
  return rewrite(graph, [&](const Application& op, size_t) -> Values {
    if (!shrinks_a_layer(op.node) || uses[op.node.operands[0]] > 1) return {};
    const Node layer = op[0].node();
    const Values operands = values_of(layer.operands, op.graph);
    const Value pooled = emit(OpKind::WindowSum, {operands[0]}, op.node.attributes);
    const NameScope scope(op.graph, layer.name);
    return {emit(OpKind::Conv, {pooled, operands[1]}, layer.attributes)};
  });
}

}  // namespace cotan::cpu
