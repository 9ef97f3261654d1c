// Saving a model as the very file that it came from, with its present weights.
#pragma once

#include "formats/onnx/export/interface.h"

namespace cotan::onnx {

/// Whether the graph is one imported model, with its own inputs and outputs.
bool is_whole_import(const Graph& graph);

/// That file, if all the graphs are such, or are a cut that must keep its types. Otherwise nothing.
std::optional<Model> as_imported(const std::vector<Graph>& graphs, const Interface& interface);

}  // namespace cotan::onnx
