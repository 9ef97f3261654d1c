// The ops that draw random numbers.
#pragma once

#include "formats/onnx/model.h"

namespace cotan::onnx {

/// Whether the node draws in every run. Dropout does not.
bool is_random(const NodeDef& node);
/// Whether some run of the graph may draw outside a trainer, and so needs a seed.
bool may_draw(const GraphDef& graph);

}  // namespace cotan::onnx
