// Comparing tensors bit by bit.
#pragma once

#include <cstring>

#include "cotan/tensor.h"

namespace cotan {

/// On any devices. It allocates nothing for host tensors.
inline bool same_data(const Tensor& a, const Tensor& b) {
  if (a.type() != b.type()) return false;
  if (a.byte_count() == 0 || (a.raw() == b.raw() && a.device() == b.device())) return true;
  return std::memcmp(a.to(Device::Cpu).raw(), b.to(Device::Cpu).raw(), a.byte_count()) == 0;
}

}  // namespace cotan
