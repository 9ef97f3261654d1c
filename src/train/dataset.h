// Tensors with a row for each sample, and the batches that are cut from them.
#pragma once

#include "cotan/func.h"
#include "formats/file.h"

namespace cotan {

/// A mapped file may be rewritten or cut short at any time. So small mapped tensors are copied at once. Large ones stay
/// on disk until their rows are needed, and a batch that was read after a change is an error.
class Dataset {
 public:
  /// Batches come in the types of `inputs`, and with no wider float than `policy` computes in.
  Dataset(const Feeds& data, const std::vector<InputSpec>& inputs, PrecisionPolicy policy);

  struct Column {
    std::string name;
    Tensor tensor;
    DType batch_type;
  };
  const std::vector<Column>& columns() const { return columns_; }
  int64_t size() const { return columns_[0].tensor.shape()[0]; }

  Feeds batch(int64_t begin, int64_t end) const;
  Feeds batch(std::span<const int64_t> rows) const;

 private:
  Tensor guarded(const Tensor& host);
  /// Takes each column's rows as they are stored, in copies if a file is watched.
  Feeds batch_of(const std::function<Tensor(const Tensor& column)>& take) const;

  std::vector<WatchedFile> files_;
  std::vector<Column> columns_;
};

/// A host tensor of a batch, in the type that a `Dataset` would give it.
Tensor in_batch_type(const Feed& feed, const std::vector<InputSpec>& inputs, PrecisionPolicy policy);

}  // namespace cotan
