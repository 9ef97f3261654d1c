// Comparing tensors bit by bit.
#pragma once

#include <cstring>

#include "ir/stowage.h"

namespace cotan {

/// On any devices. It allocates nothing for host tensors that are not stowable.
inline bool same_data(const Tensor& a, const Tensor& b) {
  if (a.type() != b.type()) return false;
  if (a.byte_count() == 0 || Stowage::coincide(a, b)) return true;
  const Tensor first = Stowage::lease(a.to(Device::Cpu)), second = Stowage::lease(b.to(Device::Cpu));
  return std::memcmp(first.raw(), second.raw(), a.byte_count()) == 0;
}

}  // namespace cotan
