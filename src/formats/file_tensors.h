// Making tensors of a file's bytes, so that those are in memory once and can be stowed.
#pragma once

#include <map>

#include "cotan/tensor.h"
#include "formats/file.h"

namespace cotan {

/// A frozen tensor of the data, which is of the type's size. It is a copy, unless the data has an owner and is aligned.
/// The pages of a mapping are given back as they are copied.
Tensor file_tensor(const FileContents& data, const TensorType& type);

/// A file that is being divided among tensors.
class FileParts {
 public:
  /// With `is_own_copy` the contents come from `read_file`, and only `take` may read the parts that it is asked for.
  FileParts(FileContents contents, bool is_own_copy) : contents_(std::move(contents)), is_own_copy_(is_own_copy) {}

  Bytes bytes() const { return contents_.bytes; }
  /// As `file_tensor`, for a part of `bytes()`. Parts may overlap.
  Tensor take(Bytes part, const TensorType& type);

 private:
  FileContents contents_;
  bool is_own_copy_;
  std::map<const std::byte*, Tensor> taken_;  ///< By where each part ends. These never overlap.
};

}  // namespace cotan
