// Recognises layers, and the arithmetic on channels that surrounds them.
#include "backends/cpu/lowerings/layer_graph.h"

#include "compiler/hoisting.h"
#include "compiler/per_channel.h"

namespace cotan::cpu {

bool is_pointwise(const ConvolutionShape& shape) {
  return shape.groups == 1 && !is_depthwise(shape) && keeps_pixels(shape.window);
}

std::optional<Nonlinearity> nonlinearity_of(const Node& node) {
  if (node.kind == OpKind::Relu) return Nonlinearity{.low = 0};
  if (node.kind != OpKind::Activation) return std::nullopt;
  const auto& [kind, alpha, beta] = attributes<ActivationAttributes>(node);
  if (kind == Activation::Clip && alpha <= beta)
    return Nonlinearity{.low = static_cast<float>(alpha), .high = static_cast<float>(beta)};
  const RowActivation activation(kind, alpha, beta);
  return activation ? std::optional(Nonlinearity{.activation = activation}) : std::nullopt;
}

bool LayerGraph::has_convolutions(const Graph& graph) {
  return std::ranges::any_of(
      graph.nodes(), [](const Node& node) { return node.kind == OpKind::Conv && node.results[0].shape.rank() == 4; });
}

LayerGraph::LayerGraph(const Graph& graph)
    : graph_(graph), frozen_(frozen_nodes(graph)), uses_(count_uses(graph)), last_reader_(graph) {
  const std::vector<bool> live = live_nodes(graph);
  for (uint32_t index = 0; index < live.size(); ++index)
    if (live[index])
      for (const ValueId operand : graph.nodes()[index].operands) last_reader_[operand] = {index, 0};
}

std::optional<ValueId> LayerGraph::only_reader(ValueId value) const {
  const ValueId reader = last_reader_[value];
  const auto& operands = node(reader).operands;
  // The one use may be as an output.
  if (uses_[value] != 1 || std::ranges::find(operands, value) == operands.end()) return std::nullopt;
  return reader;
}

std::optional<ConvolutionShape> LayerGraph::layer_at(ValueId value) const {
  const Node& layer = node(value);
  if (layer.kind != OpKind::Conv || uses_[value] == 0 || is_frozen(value) || !is_frozen(layer.operands[1]))
    return std::nullopt;
  const TensorType &x = graph_.type(layer.operands[0]), &y = layer.results[0];
  if (y.dtype != DType::F32 || y.shape.rank() != 4 || !attributes<WindowAttributes>(layer).channels_last)
    return std::nullopt;
  if (x.shape.element_count() == 0 || y.shape.element_count() == 0) return std::nullopt;
  return convolution_of(layer, x.shape, y.shape);
}

std::optional<LayerGraph::WithChannels> LayerGraph::with_channels(ValueId value, OpKind kind) const {
  const Node& arithmetic = node(value);
  if (arithmetic.kind != kind) return std::nullopt;
  const size_t sides = kind == OpKind::Sub ? 1 : 2;
  for (size_t side = 0; side < sides; ++side) {
    const ValueId numbers = arithmetic.operands[1 - side];
    if (is_frozen(numbers) && is_per_channel(graph_.value(numbers), arithmetic.results[0].shape.rank() - 1))
      return WithChannels{.image = arithmetic.operands[side], .numbers = numbers};
  }
  return std::nullopt;
}

}  // namespace cotan::cpu
