// Hashing lists of parts.
#include "ir/digest.h"

#include <xxhash.h>

namespace cotan {
namespace {

Digest digest_of(const void* data, size_t size) {
  const XXH128_hash_t hash = XXH3_128bits(data, size);
  return {hash.high64, hash.low64};
}

}  // namespace

Digester& Digester::add_text(std::string_view text) {
  add(text.size());
  bytes_ += text;
  return *this;
}

Digester& Digester::add_type(const TensorType& type) {
  add(type.dtype).add(type.shape.rank());
  for (const int64_t size : type.shape) add(size);
  return *this;
}

Digester& Digester::add_data(const Tensor& tensor) {
  return add_type(tensor.type()).add(digest_of(tensor.raw(), tensor.byte_count()));
}

Digest Digester::finish() {
  const Digest digest = digest_of(bytes_.data(), bytes_.size());
  bytes_.clear();
  return digest;
}

}  // namespace cotan
