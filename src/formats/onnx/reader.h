// Reading the bytes of an ONNX file into a `Model`.
#pragma once

#include "formats/file_tensors.h"
#include "formats/onnx/model.h"

namespace cotan::onnx {

/// In a file, and once its functions are inlined. The largest real models have about 100,000.
inline constexpr size_t kMaxNodes = 1000000;

/// Tensors point into contents that have an owner, where alignment allows, and copy the others.
struct ModelFile {
  FileContents contents;
  bool is_own_copy = false;  ///< The reader may then move data within it, to align it, and give parts of it back.
  /// Gives the file that holds external data, from the location that the model states.
  std::function<FileParts&(const std::string& location)> open_external;
};

/// Throws `ErrorKind::BadFile` with a message that leaves it to the caller to name the file.
Model read_model(const ModelFile& file);

/// Reads a `TensorProto` that lies inside `file`.
StoredTensor read_tensor(std::string_view message, const ModelFile& file);

}  // namespace cotan::onnx
