// What a save may replace, and finding out before the work whether it can succeed.
#pragma once

#include "cotan/tensor_files.h"

namespace COTAN_PUBLIC cotan {

/// A save replaces only an empty file, or one whose contents are of the same kind.
enum class FileKind {
  Model,       ///< ONNX.
  Checkpoint,  ///< A `Trainer`'s.
  Tensors,     ///< npy, npz, safetensors or GGUF. They may also replace the next two.
  Weights,     ///< Tensors that are marked as a model's parameters.
  Results,     ///< Tensors that are marked as what a model computed.
  GgufModel,   ///< A GGUF file that names its architecture.
};

struct PlannedOutput {
  FileKind kind;
  /// Of weights or results. Those replace unmarked tensors, which may be a data set, only if they have all their names.
  std::vector<std::string> names;
  uint64_t least_bytes = 0;
};

/// Throws `ErrorKind::BadFile` if such a file could not be saved at `path`, or might not replace what is there.
/// It also clears away the unfinished files that killed processes left in that folder.
void check_output(const std::filesystem::path& path, const PlannedOutput& output);

/// `save_tensors`, with the mark of `FileKind::Weights` or `FileKind::Results`.
void save_tensors_as(FileKind kind, TensorFile file, const std::filesystem::path& path);

/// The files that hold a model's external data. There are none if `model` is no ONNX file.
std::vector<std::filesystem::path> external_data_of(const std::filesystem::path& model);

}  // namespace cotan
