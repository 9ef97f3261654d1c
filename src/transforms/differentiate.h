// Differentiation inside one graph, for callers that go on building after it.
#pragma once

#include "cotan/transforms.h"

namespace cotan {

/// Appends the backward pass of `output` to its graph, and gives the gradient for each of `wrt`, which may be any
/// float values. Call `raise` first, so that spelled-out composites get their own backward ops.
Values append_gradients(const Value& output, const Value& cotangent, const Values& wrt);
/// The same from several outputs of `graph`. A null cotangent, and a null gradient, is zero. `wrt` may have gaps.
Values pull_back(Graph& graph, const Values& outputs, const Values& cotangents, const Values& wrt);

/// Values with their tangents, of which a null one is zero.
struct Duals {
  Values primals, tangents;
};
/// Builds a copy of `body` in `target`, with its forward derivative, and gives its outputs.
Duals push_forward(const Graph& body, Graph& target, const Duals& arguments);

/// The inputs and parameters of these names. Throws unless all are floats.
Values differentiable_sources(const Graph& graph, const Names& wrt);
/// The output that `options` picks. Throws unless it is a float.
Value differentiated_output(const Graph& graph, const GradOptions& options);

/// `stem` + `suffix`, or with the first number from 2 between them that no input, parameter or output has.
std::string fresh_name(const Graph& graph, std::string_view stem, std::string_view suffix = "");

}  // namespace cotan
