// Cutting a model before it is checked, so that what follows the cut may be anything.
#pragma once

#include "formats/onnx/model.h"

namespace cotan::onnx {

/// Makes these tensors the outputs of a graph whose nodes are sorted, and drops the nodes and the stored tensors that
/// they do not need. Its inputs stay, so that it takes the same calls.
void cut(GraphDef& graph, const Strings& outputs);

}  // namespace cotan::onnx
