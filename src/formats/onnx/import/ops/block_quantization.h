// Weights that a file stores in blocks of a few bits, each with its own scale.
#pragma once

#include "formats/onnx/import/call.h"

namespace cotan::onnx {

/// For a `DequantizeLinear` of a stored matrix in blocks: its result, in the form that raising turns into products with
/// the codes and gathers from them. Null for any other.
Value dequantize_stored_blocks(const Call& op);

Importers block_quantization_importers();

}  // namespace cotan::onnx
