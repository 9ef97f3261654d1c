// Folding the updates that a model has apart into the tensors that are saved, in a type that keeps them.
#pragma once

#include <set>

#include "cotan/conversion.h"
#include "models/weights.h"

namespace cotan::models {

/// How a format stores matrices.
struct MergeTarget {
  SaveOptions asked;            ///< This is obeyed, and the remarks say what it costs.
  std::optional<DType> floats;  ///< Their usual type, unless that is the one that they have.
  bool holds_blocks = true;     ///< Otherwise those usually become f16.
};

struct Parameters {
  std::map<std::string, StoredTensor> tensors;
  std::set<std::string> settled;  ///< Those whose type was chosen for an update's sake, and must stay.
};

/// The present values, by the names that the model has for them. A sum is computed only when it is read. `formats` has
/// those of the parameters that were loaded as blocks.
Parameters merged_parameters(const Func& model, const std::map<std::string, BlockFormat>& formats,
                             const MergeTarget& target, std::vector<std::string>& remarks);

/// The same as a folder has them: numbers, in `dtype` if there is one.
std::map<std::string, Tensor> as_numbers(const Parameters& parameters, std::optional<DType> dtype);
/// Both, for a model that came from a folder.
std::map<std::string, Tensor> merged_tensors(const Func& model, std::vector<std::string>& remarks);

}  // namespace cotan::models
