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

struct Difference {
  size_t output = 0;
  double error = 0;
};

/// The output with the largest difference, as a share of that output's largest magnitude. Integers, infinities and
/// NaNs must be the same, or the error is infinite.
Difference largest_difference(const std::vector<Tensor>& found, const std::vector<Tensor>& expected);

/// The first node whose result is past the tolerance, given an output that is.
size_t first_diverging_node(const Graph& graph, ValueId output, const Comparison& comparison);

}  // namespace cotan::cli
