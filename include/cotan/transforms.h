// Functions from a graph to a graph. They leave their argument alone, keep its parameters' values, and compose.
// Where a name that one adds is taken, it gets a number: `d_output2`, `grad2.W`, `tangent2.x`.
#pragma once

#include <functional>

#include "cotan/graph.h"

namespace COTAN_PUBLIC cotan {

struct GradOptions {
  std::string output;  ///< The output to differentiate; the first by default.
};

/// The graph's outputs, then `grad.NAME` for each input or parameter in `wrt`.
/// Adds the input `d_output`, the cotangent, which is all ones when not fed.
Graph grad_with_loss(const Graph& graph, const Names& wrt, const GradOptions& options = {});

/// The graph's outputs, then `tangent.NAME` for each of them that is a float.
/// Adds an input `tangent.NAME` for each entry of `wrt`.
Graph jvp(const Graph& graph, const Names& wrt);

/// The outputs of `grad_with_loss`, then `tangent.grad.NAME`: the Hessian times the inputs `tangent.NAME`.
Graph hvp(const Graph& graph, const Names& wrt, const GradOptions& options = {});

/// The graph's outputs, then `grad.NAME` with the axes of the output followed by those of NAME.
Graph jacobian(const Graph& graph, const Names& wrt, const GradOptions& options = {});

/// Gives the inputs and parameters in `mapped`, and every output, a new first axis of `size`.
/// A mapped parameter needs a new value.
Graph vmap(const Graph& graph, const Names& mapped, int64_t size);

/// Rewrites every backward op whose kind is not in `keep` into primitives.
Graph decompose_backward_ops_except(const Graph& graph, const std::vector<OpKind>& keep = {});

/// Builds a gradient for each operand (null for none). It is called once, at once, with values of another graph.
using GradientRule = std::function<Values(const Values& operands, const Value& result, const Value& dy)>;

/// `result`, but differentiated by `rule` as a function of `operands`, whatever computed it.
Value custom_gradient(const Value& result, const Values& operands, const GradientRule& rule);

/// Computes `value` now, for a builder that needs it as a shape or a branch. In a `Func`, inputs that hold sizes or
/// flags then join the signature, and any other data ends a stage here (stages.h).
Tensor known_value(const Value& value);

}  // namespace cotan
