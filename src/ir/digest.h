// A hash that is wide enough to stand for what was hashed.
#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <type_traits>

#include "cotan/tensor.h"

namespace cotan {

struct Digest {
  uint64_t high = 0, low = 0;
  auto operator<=>(const Digest&) const = default;
};

/// Takes parts one by one, so that no two lists of them give the same bytes.
class Digester {
 public:
  template <class Plain>
    requires std::has_unique_object_representations_v<Plain>
  Digester& add(const Plain& part) {
    bytes_.append(reinterpret_cast<const char*>(&part), sizeof part);
    return *this;
  }
  Digester& add_text(std::string_view text);
  Digester& add_type(const TensorType& type);
  /// Of a tensor on the host.
  Digester& add_data(const Tensor& tensor);

  /// Of all the parts since the last call.
  Digest finish();

 private:
  std::string bytes_;
};

}  // namespace cotan
