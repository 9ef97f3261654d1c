#include "train/dataset.h"

#include "ir/fail.h"
#include "ir/format.h"

namespace cotan {
namespace {

constexpr size_t kLargestCopy = 64 << 20;  // a few hundredths of a second, and little beside what a step takes

/// A type that would not suit the input is left as it is, for the step to refuse.
DType batch_type_of(const Feed& feed, const std::vector<InputSpec>& inputs, PrecisionPolicy policy) {
  const DType given = feed.value.tensor.dtype();
  if (given == DType::F64 && policy == PrecisionPolicy::F64) return given;
  for (const InputSpec& input : inputs) {
    if (input.name != feed.name) continue;
    return (is_float(input.dtype) ? given != DType::U8 : !is_float(given)) ? input.dtype : given;
  }
  const bool is_f64_model = std::ranges::count(inputs, DType::F64, &InputSpec::dtype) > 0;
  return given == DType::F64 && !is_f64_model ? DType::F32 : given;
}

Tensor converted(const std::string& name, const Tensor& rows, DType dtype) {
  Tensor result = rows.cast(dtype);
  if (!is_float(dtype) && dtype != rows.dtype()) {
    require(result.to_vector<int64_t>() == rows.to_vector<int64_t>(),
            "the data's \"{}\" has values that the model's {} cannot hold", name, dtype);
  }
  return result;
}

}  // namespace

Dataset::Dataset(const Feeds& data, const std::vector<InputSpec>& inputs, PrecisionPolicy policy) {
  require(!data.empty(), "the data has no tensors");
  for (const Feed& feed : data) {
    const Tensor& tensor = feed.value.tensor;
    require(tensor && tensor.shape().rank() > 0, "the data's \"{}\" needs a row for each sample", feed.name);
    columns_.push_back({feed.name, guarded(tensor.to(Device::Cpu)), batch_type_of(feed, inputs, policy)});
    require(tensor.shape()[0] == size(), "the data's \"{}\" has {} rows, but \"{}\" has {}", feed.name,
            tensor.shape()[0], columns_[0].name, size());
  }
  require(size() > 0, "the data has no rows");
}

Tensor Dataset::guarded(const Tensor& host) {
  const std::optional<WatchedFile> file =
      WatchedFile::behind({static_cast<const std::byte*>(host.raw()), host.byte_count()});
  if (!file) return host;
  const void* data = file->contents().bytes.data();
  Tensor watched = data == host.raw() ? host : Tensor::wrap(data, host.type(), file->contents().owner);
  if (host.byte_count() > kLargestCopy) {
    files_.push_back(*file);
    return watched;
  }
  Tensor copy = watched.clone();
  file->check();
  return copy;
}

Feeds Dataset::batch_of(const std::function<Tensor(const Tensor& column)>& take) const {
  std::vector<Tensor> stored;
  for (const Column& column : columns_) stored.push_back(take(column.tensor));
  for (const WatchedFile& file : files_) file.check();
  Feeds feeds;
  for (size_t i = 0; i < columns_.size(); ++i) {
    feeds.push_back({columns_[i].name, converted(columns_[i].name, stored[i], columns_[i].batch_type)});
  }
  return feeds;
}

Feeds Dataset::batch(int64_t begin, int64_t end) const {
  return batch_of([&](const Tensor& column) {
    const Tensor rows = column.rows(begin, end);
    return files_.empty() ? rows : rows.clone();
  });
}

Feeds Dataset::batch(std::span<const int64_t> rows) const {
  return batch_of([&](const Tensor& column) {
    Tensor picked = Tensor::empty(column.shape().with(0, std::ssize(rows)), column.dtype());
    const size_t row_bytes = column.byte_count() / size();
    const auto* from = static_cast<const std::byte*>(column.raw());
    auto* to = static_cast<std::byte*>(picked.mutable_raw());
    for (const int64_t row : rows) to = std::copy_n(from + row * row_bytes, row_bytes, to);
    return picked;
  });
}

Tensor in_batch_type(const Feed& feed, const std::vector<InputSpec>& inputs, PrecisionPolicy policy) {
  return converted(feed.name, feed.value.tensor, batch_type_of(feed, inputs, policy));
}

}  // namespace cotan
