// Hashing lists of parts.
#include "ir/digest.h"

#include <xxhash.h>

namespace cotan {

Digest digest_of(const void* data, size_t size) {
  const XXH128_hash_t hash = XXH3_128bits(data, size);
  return {hash.high64, hash.low64};
}

Digester& Digester::add_text(std::string_view text) {
  add(text.size());
  return text.empty() ? *this : add_bytes(text.data(), text.size());
}

Digester& Digester::add_type(const TensorType& type) {
  return add(type.dtype).add(type.shape.rank()).add_bytes(type.shape.begin(), type.shape.rank() * sizeof(int64_t));
}

Digester& Digester::add_data(const Tensor& tensor) {
  return add_type(tensor.type()).add(digest_of(tensor.raw(), tensor.byte_count()));
}

Digest Digester::finish() {
  const Digest digest = digest_of(bytes_.data(), used_);
  used_ = 0;
  return digest;
}

}  // namespace cotan
