// A hash that is wide enough to stand for what was hashed.
#pragma once

#include <compare>
#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>

#include "cotan/tensor.h"

namespace cotan {

struct Digest {
  uint64_t high = 0, low = 0;
  auto operator<=>(const Digest&) const = default;
};

Digest digest_of(const void* data, size_t size);

/// For hash tables.
struct DigestHash {
  size_t operator()(const Digest& digest) const noexcept { return digest.low; }
};

/// Takes parts one by one, so that no two lists of them give the same bytes.
class Digester {
 public:
  template <class Plain>
    requires std::has_unique_object_representations_v<Plain>
  Digester& add(const Plain& part) {
    return add_bytes(&part, sizeof part);
  }
  Digester& add_text(std::string_view text);
  Digester& add_type(const TensorType& type);
  /// Of a tensor on the host.
  Digester& add_data(const Tensor& tensor);

  /// Of all the parts since the last call.
  Digest finish();

 private:
  Digester& add_bytes(const void* data, size_t size) {
    if (size > bytes_.size() - used_) bytes_.resize(2 * (used_ + size));
    std::memcpy(bytes_.data() + used_, data, size);
    used_ += size;
    return *this;
  }

  std::string bytes_;
  size_t used_ = 0;
};

}  // namespace cotan
