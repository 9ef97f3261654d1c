// The conformance table: one row for each way of using an op. Every device, transform and outside oracle runs it.
#pragma once

#include <functional>

#include "cotan/nn.h"
#include "cotan/quantized.h"

namespace cotan::conformance {

/// Seeded data for one operand. Floats are normal, or uniform between the bounds if those differ.
/// Integers are uniform from `low` up to, but without, `high`.
struct Data {
  Shape shape;
  DType dtype = DType::F32;
  double low = 0, high = 0;
  std::optional<BlockFormat> format;  ///< Of bytes, whose scales are then such that no weight is much above 1.
};

struct Case {
  std::string name;
  std::vector<Data> operands;
  std::function<Value(const Values&)> build;
  bool is_flat = false;      ///< Its derivative is zero wherever it has one.
  bool is_composed = false;  ///< JAX also checks its second derivatives, and its gradients under `vmap`.

  /// The operands are the inputs "0", "1" and on. Those of f32 take the type `floats`.
  Graph graph(DType floats = DType::F32) const;
  Feeds feeds(DType floats = DType::F32, uint64_t seed = 0) const;
  /// The operands that have a gradient which is not zero. None if the result is no float.
  Names differentiable() const;
  /// Whether only some devices can run it, and no ONNX file can hold it.
  bool has_linear_algebra() const;
};

const std::vector<Case>& table();

}  // namespace cotan::conformance
