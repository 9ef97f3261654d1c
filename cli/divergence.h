// Measuring how far a device is from Reference, and finding the node where it parts from it.
#pragma once

#include <cotan/session.h>

namespace cotan::cli {

struct Comparison {
  Session device;
  Session reference;
  Feeds feeds;
  double tolerance;
};

/// For each tensor, the largest difference as a share of its largest magnitude; infinities and NaNs must be the same.
/// For integers, the share of them that differ.
std::vector<double> errors_of(const std::vector<Tensor>& found, const std::vector<Tensor>& expected);

/// How far each output moves on `Reference` when the float inputs and parameters change by a little more than rounding
/// does. In a large network that moves some ReLUs across their kinks, and gradients by a percent or so.
std::vector<double> sensitivities(const Graph& graph, const Comparison& comparison,
                                  const std::vector<Tensor>& expected);

/// The first node whose result is past the tolerance, given an output that is.
size_t first_diverging_node(const Graph& graph, ValueId output, const Comparison& comparison);

}  // namespace cotan::cli
