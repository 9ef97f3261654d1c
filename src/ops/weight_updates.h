// Low-rank updates of quantized weights. The sum of the two cannot be stored as the weight is, so a model takes the
// update apart: given NAME#lora_a [rank, in] and NAME#lora_b [out, rank], it adds x A^T B^T to its products with NAME.
#pragma once

#include "ops/quantized.h"

namespace cotan {

inline constexpr const char* kUpdateA = "#lora_a";
inline constexpr const char* kUpdateB = "#lora_b";

/// A byte for each weight, with one scale and zero for all of them or for each output.
struct ByteCoding {
  bool is_transposed = false;  ///< Whether the codes are [in, out].
  Tensor constant_scales;      ///< Where those are no parameter.
};

/// A quantized matrix that takes an update.
struct QuantizedWeight {
  std::string name;  ///< Of the parameter with its codes.
  Shape shape;       ///< [out, in].
  /// Nothing where no other matrix can be stored in its place.
  std::variant<std::monostate, BlockFormat, GroupCoding, ByteCoding> coding;
  /// The parameters with its scales and zeros, if any. In groups nothing else reads them, and zeros that are bytes are
  /// packed like codes. A `ByteCoding` names its zeros only if nothing else depends on its scales.
  std::string scales, zeros;
};

/// For builders: notes that the model takes an update for this weight.
void offer_update(Graph& graph, QuantizedWeight weight);
/// Those that were offered while the graph was built, each once, but for any that it reads in other ways too.
std::vector<QuantizedWeight> updatable_weights(const Graph& graph);

/// For builders: the rank of the update that the enclosing `Func`s give the weight, or 0.
int64_t given_rank(const Graph& graph, const QuantizedWeight& weight);

/// Offers an update for `bytes`, if that is a parameter. Gives `product`, which is x W^T, with any that is given.
Value with_given_update(const Value& product, const Value& x, const Value& bytes, BlockFormat format);

}  // namespace cotan
