// Turning a model's graphs into the contents of an ONNX file.
#pragma once

#include "formats/onnx/export/samples.h"
#include "formats/onnx/model.h"

namespace cotan::onnx {

/// What was imported keeps its nodes, and the rest is written in the standard's ops.
Model to_model(Samples samples);

}  // namespace cotan::onnx
