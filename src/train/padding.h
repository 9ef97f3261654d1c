// Finding which positions of a batch are padding.
#pragma once

#include "cotan/layers.h"

namespace cotan {

/// Which axis of a model's features is which.
struct FeatureAxes {
  int64_t batch = 0;
  Ints positions, channels;
};

/// What the model was given for an input. Null for an optional one that it went without.
Value argument_for(const Graph& graph, const std::string& name);

struct Padding {
  /// [batch, positions...] in f32: 1 where a position counts, and 0 for padding. Null if there is none.
  Value counts;
  bool needs_sizes = false;  ///< Whether a size went into that as a number.
};

/// From the model's `inputs`, which must have been declared in the features' graph. Throws where it is unclear which of
/// them is the mask or what it means, and `options` does not say.
Padding find_padding(const Value& features, const FeatureAxes& axes, const std::vector<InputSpec>& inputs,
                     const HeadOptions& options);

}  // namespace cotan
