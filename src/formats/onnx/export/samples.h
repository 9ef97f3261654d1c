// cotan's graphs have static shapes, so a model's dynamic axes are recovered by building it at several sizes and
// walking those graphs in step.
#pragma once

#include "cotan/func.h"

namespace cotan::onnx {

struct Samples {
  std::vector<Graph> graphs;      ///< One, if no axis is dynamic.
  std::vector<InputSpec> inputs;  ///< An axis that could not be varied is fixed here.
  std::string decisive_input;     ///< One whose values a builder read, if any. It was given zeros.
  bool is_interface_only = false;
};

Samples take_samples(const Func& model);
Samples take_samples(const Graph& graph);

/// The same value in each sample's graph.
using Sampled = Values;

}  // namespace cotan::onnx
