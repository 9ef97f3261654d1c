// Low-rank updates of weights. Their sum may not survive being stored as the weight is, so a model takes the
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

struct FloatCoding {
  bool is_transposed = false;  ///< Whether the matrix is [in, out].
  bool is_imported = false;    ///< From an ONNX file, which an update that stays apart would add nodes to.
};

/// A matrix that takes an update.
struct UpdatableWeight {
  std::string name;  ///< Of the parameter with its codes or its floats.
  Shape shape;       ///< [out, in].
  /// Nothing where no other matrix can be stored in its place.
  std::variant<std::monostate, BlockFormat, GroupCoding, ByteCoding, FloatCoding> coding;
  /// The parameters with its scales and zeros, if any. In groups nothing else reads them, and zeros that are bytes are
  /// packed like codes. A `ByteCoding` names its zeros only if nothing else depends on its scales.
  std::string scales, zeros;

  bool is_quantized() const { return !std::holds_alternative<FloatCoding>(coding); }
};

/// For builders: notes that the model takes an update for this weight.
void offer_update(Graph& graph, UpdatableWeight weight);
/// Those that were offered while the graph was built, each once, but for any that it reads in other ways too.
std::vector<UpdatableWeight> updatable_weights(const Graph& graph);

/// For builders: the rank of the update that the enclosing `Func`s give the weight, or 0.
int64_t given_rank(const Graph& graph, const UpdatableWeight& weight);

/// For builders: whether they give the parameter an f32 tensor, which may hold what its stored type cannot.
bool is_given_in_f32(const Graph& graph, const std::string& name);

/// Offers an update for a weight that has been declared. Gives `product`, which is x W^T, with any that is given.
Value with_given_update(const Value& product, const Value& x, const UpdatableWeight& weight);
/// The same for `bytes`, if that is a parameter.
Value with_given_update(const Value& product, const Value& x, const Value& bytes, BlockFormat format);

}  // namespace cotan
