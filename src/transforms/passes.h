// The passes that serve every device. None changes a graph's inputs, parameters or outputs.
#pragma once

#include <functional>

#include "cotan/graph.h"

namespace cotan {

/// Folds constants, merges common subexpressions, applies algebraic identities and drops dead nodes.
Graph simplify(const Graph& graph);

/// Recognises composites that an exporter spelled out in small ops. It expects a simplified graph, and gives one.
/// The norms that stay spelled out are made as accurate as the composites (statistics.h).
Graph raise(Graph graph);

/// Whether a composite node of `graph` stays whole.
using KeepWhole = std::function<bool(const Graph& graph, const Node& node)>;

/// Decomposes every other composite, and those that its decomposition uses in turn. It leaves bodies alone.
Graph decompose(const Graph& graph, const KeepWhole& keep);

/// Rewrites types as the policy says. `F64` also changes those of float inputs, parameters, outputs and bodies.
Graph apply_policy(const Graph& graph, PrecisionPolicy policy);

/// As `known_value`, but null unless the value depends on constants alone and is within that limit.
Tensor constant_value(const Value& value);

/// Gives the elements from `begin` to `end` of a value, in row-major order.
using ConstantReader = std::function<Tensor(int64_t begin, int64_t end)>;
/// For a constant that may be too large to hold whole. Null if it is no constant, or would take too long to read.
ConstantReader constant_reader(const Value& value);

}  // namespace cotan
