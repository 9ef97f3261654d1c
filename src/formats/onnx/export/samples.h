// cotan's graphs have static shapes, so a model's dynamic axes are recovered by building it at several sizes and
// walking those graphs in step.
#pragma once

#include <set>

#include "cotan/func.h"

namespace cotan::onnx {

struct Samples {
  std::vector<Graph> graphs;              ///< One, if no axis is dynamic.
  std::vector<InputSpec> inputs;          ///< An axis that could not be varied is fixed here.
  std::set<std::string> decisive_inputs;  ///< Those whose values a builder read. It was given zeros.
  /// The last graph is far larger than the others, to expose a slice that only starts to cut at a greater length.
  bool ends_with_large = false;
  bool is_interface_only = false;
};

Samples take_samples(const Func& model);
Samples take_samples(const Graph& graph);

/// The same value in each sample's graph.
using Sampled = Values;

}  // namespace cotan::onnx
