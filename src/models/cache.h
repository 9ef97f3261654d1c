// The keys and values of one conversation or one batch, on their device.
#pragma once

#include "compiler/backend.h"
#include "models/decoder.h"

namespace cotan::models {

/// A tensor for each layer, as `CacheLayer::shape` says. Nothing clears them, since attention reads only what it has
/// written. So on the host, room that is never used takes no memory.
class Cache {
 public:
  /// It allocates nothing yet. The decoder must outlive it.
  Cache(const Decoder& decoder, const GeneratorOptions& options, int64_t rows);

  bool has_room_for(int64_t tokens) const { return !layers_.empty() && tokens <= capacity_; }
  /// Makes new tensors with room for so many tokens in each row, and keeps the first `kept` of each.
  void grow(int64_t tokens, int64_t kept);
  /// Some rows of each layer's tensor, by its name.
  std::map<std::string, Tensor> rows(int64_t first, int64_t count) const;

 private:
  int64_t default_capacity(PrecisionPolicy policy) const;
  Tensor allocate(const CacheLayer& layer, int64_t capacity) const;
  void copy_tokens(const Tensor& from, const Tensor& to, int64_t count) const;

  const Decoder& decoder_;
  Device device_;
  const Backend& backend_;
  DType dtype_;
  int64_t rows_;
  int64_t capacity_;  ///< Until there are tensors, the one to start with.
  std::vector<Tensor> layers_;
};

/// A GPU writes only to parameters that start at a multiple of so many bytes, and each row must be able to be one.
inline constexpr int64_t kRowAlignment = 256;

}  // namespace cotan::models
