// Which of a model's stored tensors are parameters, and which of those are weights to train.
#pragma once

#include "formats/onnx/source.h"

namespace cotan::onnx {

/// Gives the source's file a tensor for each parameter that its exporter merged into another, and notes those.
void separate_weights(Source& source);

/// Gives each stored tensor that could be a parameter a name that no other has: its own, where that is free.
void name_parameters(GraphDef& graph);

/// Fills in the source's `parameters`, `weights`, `tied` and `constants`, and turns the other tensors of its graph back
/// into constants. Those in `trainable` are trained whatever they look like.
void choose_weights(Source& source, const Strings& trainable);

/// Ends the study of the weights' values. From here on they may be stowed, and tied copies are at once.
void allow_stowing(Source& source);

/// Whether a stored tensor of that name is only the default of an input, which the call feeds.
bool is_overridden(const Source& source, const Graph& graph, const std::string& name);

/// Declares all of the source's parameters, and gives the value of each tensor in its `weights`, by parameter.
std::unordered_map<std::string_view, Value> declare_weights(const Source& source, Graph& graph);

}  // namespace cotan::onnx
