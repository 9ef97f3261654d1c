// The files of a Core ML package.
#pragma once

#include <filesystem>

#include "backends/coreml/ml_program.h"

namespace cotan::coreml {

/// weight.bin: tensors that are written straight from where they are.
class WeightFile {
 public:
  /// Gives the offset by which the program refers to the tensor, which is f32 or f16.
  uint64_t add(const Tensor& tensor);
  void write(const std::function<void(std::span<const std::byte>)>& sink) const;

 private:
  static constexpr uint64_t kAlignment = 64;

  std::vector<std::pair<uint64_t, Tensor>> blobs_;
  uint64_t size_ = kAlignment;  // the file's header
};

struct Package {
  std::string model;  ///< model.mlmodel
  WeightFile weights;

  /// 32 hexadecimal digits that change with any byte of the package or of `salt`.
  std::string digest(std::string_view salt) const;
  /// Whole or not at all. What is at `path` already must be a package or an empty folder.
  void save(const std::filesystem::path& path) const;
};

Package encode(const MlProgram& program);

}  // namespace cotan::coreml
