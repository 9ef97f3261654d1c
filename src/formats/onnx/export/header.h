// What a saved file has beside its graph's contents: versions, functions and metadata.
#pragma once

#include "formats/onnx/export/splice.h"

namespace cotan::onnx {

/// That of the first imported model, with the opsets and functions of all; or cotan's own if there is none.
Model make_header(const std::deque<Splice>& splices, const std::string& name);

/// Removes the metadata that names or counts classes, such as `id2label`.
void drop_class_names(Model& model);

}  // namespace cotan::onnx
