// Tensors in npy, npz, safetensors and GGUF files.
#pragma once

#include <filesystem>
#include <map>

#include "cotan/tensor.h"

namespace COTAN_PUBLIC cotan {

/// What an npz, safetensors or GGUF file holds.
struct TensorFile {
  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::string> metadata;  ///< An npz file has none.

  /// The tensors as inputs or parameters of their names.
  Feeds feeds() const;
};

struct TensorFileOptions {
  /// Maps the file instead of reading it, for each tensor that is stored aligned, uncompressed and in the machine's
  /// order. The file must not change while those live. `Trainer::fit` and `evaluate` check that it has not.
  bool map_files = false;
};

// Loaded tensors are read-only. Bytes are copied. A bad file throws `ErrorKind::BadFile`, with the path and the cause.

/// Reads npz, safetensors or GGUF, which it tells apart by their contents. GGUF's quantized tensors become the f32
/// numbers that they stand for, and its metadata becomes text; `load_gguf` keeps both as they are.
TensorFile load_tensors(const std::filesystem::path& path, const TensorFileOptions& options = {});
TensorFile load_tensors(std::span<const std::byte> bytes);
Tensor load_npy(const std::filesystem::path& path, const TensorFileOptions& options = {});
Tensor load_npy(std::span<const std::byte> bytes);

// Files are written whole or not at all, and replace only tensors, never a model or a checkpoint.
// NumPy's formats cannot hold bf16.

/// Writes the format that the path's extension names: .npz, .safetensors or .gguf.
void save_tensors(const TensorFile& file, const std::filesystem::path& path);
void save_npy(const Tensor& tensor, const std::filesystem::path& path);
std::vector<std::byte> to_safetensors(const TensorFile& file);
std::vector<std::byte> to_npz(const TensorFile& file);
std::vector<std::byte> to_npy(const Tensor& tensor);

}  // namespace cotan
