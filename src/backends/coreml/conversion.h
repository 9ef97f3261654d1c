// From a lowered graph to a function that Core ML can hold, and how the two meet.
#pragma once

#include "ops/op.h"

namespace cotan::coreml {

/// An input or output of the package.
struct Feature {
  std::string source;  ///< The graph's name for it.
  /// For an input, its place among the graph's inputs, then its parameters, then the random bits.
  /// For an output, its place among the graph's outputs, then its updates, then the overflow flags.
  size_t slot = 0;
  std::optional<Scalar> fill;  ///< The value of an optional input.
};

struct Conversion {
  /// Has no parameters, and its nodes each have an op in an ML Program.
  Graph function;
  /// For each input and output of `function`. What is empty or never read has none.
  std::vector<Feature> inputs, outputs;
  /// Gives the random bits, from the graph's inputs and parameters.
  Graph randomness;
  /// The node that each of the overflow flags is about.
  std::vector<std::string> checked;
};

/// For each parameter, whether the graph updates it or gives its gradient.
std::vector<bool> trained_params(const Graph& graph);

/// `weights` has an entry for each parameter: a frozen host tensor to store, or null to make it an input.
Conversion convert(const Graph& lowered, const Tensors& weights);

}  // namespace cotan::coreml
