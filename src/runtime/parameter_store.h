// Parameters on a device, shared by every program that runs against them.
#pragma once

#include "cotan/tensor.h"

namespace cotan {

struct Binding;

/// Thread-safe.
class ParameterStore {
 public:
  explicit ParameterStore(Device device);

  /// The value is shared until a program updates it, and then copied.
  void set(const std::string& name, TensorArg value);
  /// A read-only snapshot on the host, or a null tensor.
  Tensor get(const std::string& name) const;
};

}  // namespace cotan
