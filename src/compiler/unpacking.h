// Finding parameters again in what a backend has packed them into.
#pragma once

#include <any>

#include "compiler/view.h"
#include "ops/op.h"

namespace cotan {

/// Writes a step's operands, dense, from its results. Both are on the host.
using Unpack = std::function<void(const void* const* results, void* const* operands)>;

/// Of a `BackendOp` that brings its own code.
struct StepAttributes {
  std::string identity;
  Unpack unpack;  ///< Null unless the step loses nothing.
  std::any code;  ///< Only its backend knows what this is.
};
std::string describe(const StepAttributes& step);

/// The way back from a step's results to one parameter. It refers to no graph.
struct Unpacking {
  /// One step undone. What comes next, the result of an earlier step or the parameter, is a view of one operand.
  struct Stage {
    Unpack unpack;
    Types operands;
    size_t operand;
    View view;
  };

  std::string param;
  std::vector<Stage> stages;

  void run(Tensors results, void* data) const;
};

/// One for each parameter of at least `least_bytes` that reaches the node whole: through reshapes, transposes,
/// broadcasts, concats and steps that can be undone, of which the node must be one.
std::vector<Unpacking> find_unpackings(const Graph& graph, const Node& step, size_t least_bytes);

}  // namespace cotan
