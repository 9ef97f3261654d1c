// Building a model whose quantized weights may have been given low-rank updates.
#pragma once

#include "formats/onnx/import/linear_layers.h"

namespace cotan::onnx {

/// A `Func`'s builder for an opened model with those layers.
void build_with_updates(const std::shared_ptr<const Source>& source, std::span<const WeightWithLayers> weights,
                        Graph& graph);

}  // namespace cotan::onnx
