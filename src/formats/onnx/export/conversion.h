// Deciding how a model is saved, and making sure of the result.
#pragma once

#include "cotan/func.h"
#include "formats/onnx/model.h"

namespace cotan::onnx {

Model to_model(const Graph& graph);
/// Keeps the dynamic axes, or throws.
Model to_model(const Func& model);

}  // namespace cotan::onnx
