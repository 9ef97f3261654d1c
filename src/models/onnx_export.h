// A decoder as an ONNX graph with a key-value cache, in the interface of Optimum's exports.
#pragma once

#include "formats/onnx/model.h"
#include "models/snapshot.h"

namespace cotan::models {

/// It computes in f32. Its float matrices are stored as `dtype`, or else as they are, and keep their names and layout.
/// What the user should know is added to `remarks`.
onnx::Model onnx_of(const Snapshot& model, std::optional<DType> dtype, std::vector<std::string>& remarks);

}  // namespace cotan::models
