// Which of a model's stored tensors are parameters, and which of those are weights to train.
#pragma once

#include "formats/onnx/source.h"

namespace cotan::onnx {

/// Gives each stored tensor that could be a parameter a name that no other has: its own, where that is free.
void name_parameters(GraphDef& graph);

/// Fills in the source's `parameters` and `weights`, and turns the other tensors of its graph back into constants.
/// Those in `trainable` are trained whatever they look like.
void choose_weights(Source& source, const Strings& trainable);

}  // namespace cotan::onnx
