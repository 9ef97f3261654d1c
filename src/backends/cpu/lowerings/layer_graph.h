// What the rewrites of convolutional networks ask about a graph.
#pragma once

#include <optional>

#include "backends/cpu/kernels/activation_rows.h"
#include "backends/cpu/lowerings/windows.h"

namespace cotan::cpu {

/// Whether each pixel of the result is a product with the pixel at the same place.
bool is_pointwise(const ConvolutionShape& shape);

/// Nothing unless the node is a clamp, or an activation that has a loop of its own.
std::optional<Nonlinearity> nonlinearity_of(const Node& node);

class LayerGraph {
 public:
  /// Whether it is worth making one.
  static bool has_convolutions(const Graph& graph);

  explicit LayerGraph(const Graph& graph);

  const Node& node(ValueId value) const { return graph_.nodes()[value.node]; }
  int uses(ValueId value) const { return uses_[value]; }
  bool is_frozen(ValueId value) const { return frozen_[value.node]; }
  /// The first result of the only node that reads a value.
  std::optional<ValueId> only_reader(ValueId value) const;

  /// Nothing unless the value is used, and is a convolution of an f32 image of two axes with frozen filters.
  std::optional<ConvolutionShape> layer_at(ValueId value) const;

  /// If the value is `kind` of an image and a frozen number for each channel: those two.
  struct WithChannels {
    ValueId image, numbers;
  };
  std::optional<WithChannels> with_channels(ValueId value, OpKind kind) const;

 private:
  const Graph& graph_;
  std::vector<bool> frozen_;
  ValueMap<int> uses_;
  ValueMap<ValueId> last_reader_;
};

}  // namespace cotan::cpu
