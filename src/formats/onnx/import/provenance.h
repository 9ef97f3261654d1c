// What a file's way of storing and naming a tensor tells of where it came from.
#pragma once

#include <unordered_map>

#include "formats/onnx/model.h"

namespace cotan::onnx {

/// From `Named` on, the name is one that the model's author knows.
enum class Provenance {
  Literal,    ///< In a `Constant` node, though the file keeps its weights in initializers.
  Generated,  ///< The exporter made the name up, for a number in the code or for something that it computed.
  Named,      ///< A person or a module named it.
  Attribute,  ///< A module named it, so it is a parameter or a buffer.
  Parameter,  ///< PyTorch's exporter lists it as a parameter.
  Buffer,     ///< PyTorch's exporter lists it as no parameter.
};

class Provenances {
 public:
  /// Refers to the model.
  explicit Provenances(const Model& file);

  Provenance of(std::string_view name, bool is_initializer) const;
  /// For what PyTorch's exporter folded from parameters alone or from buffers alone, which. Otherwise `Generated`.
  Provenance of_sources(std::string_view name) const;
  /// Whether the exporter stored it as it stores the constants of a model's code, and never a parameter.
  bool is_traced(std::string_view name, Provenance provenance) const;
  bool is_from_pytorch() const { return file_.producer == "pytorch"; }
  bool is_from_cotan() const { return file_.producer == "cotan"; }

 private:
  const Model& file_;
  bool has_weight_initializers_ = false;
  std::unordered_map<std::string_view, Provenance> listed_;
  std::unordered_map<std::string_view, std::string_view> sources_;  ///< Of folded tensors, as "['mask', 'weight'".
};

/// Whether PyTorch's exporter computed the tensor. What a model itself stores keeps its own name.
bool is_folded(std::string_view name);

/// Whether the last part of a name, such as "running_mean" in "norm.running_mean", has one of these words.
bool has_word(std::string_view name, std::initializer_list<std::string_view> words);

}  // namespace cotan::onnx
