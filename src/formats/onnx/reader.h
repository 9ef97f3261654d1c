// Reading the bytes of an ONNX file into a `Model`.
#pragma once

#include "formats/file.h"
#include "formats/onnx/model.h"

namespace cotan::onnx {

/// Gives the file that holds external data, from the location that the model states.
using OpenExternal = std::function<FileContents(const std::string& location)>;

/// Tensors point into contents that have an owner, where alignment allows, and copy the others.
/// Throws `ErrorKind::BadFile` with a message that leaves it to the caller to name the file.
Model read_model(const FileContents& file, const OpenExternal& open_external);

/// Reads a `TensorProto` that lies inside `file`.
StoredTensor read_tensor(std::string_view message, const FileContents& file, const OpenExternal& open_external);

}  // namespace cotan::onnx
