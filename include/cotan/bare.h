// Bare values: numbers that have no type of their own until they meet a tensor.
//
// `Graph::constant(0.1)` is one, and so is whatever arithmetic, views, joins and sums make of bare values alone.
#pragma once

#include "cotan/graph.h"

namespace COTAN_PUBLIC cotan {

/// Whether it would take the type of a tensor that it met. Its `dtype()` is what it has if it meets none.
bool is_bare(const Value& x);

/// A constant whose elements are bare numbers. It refuses to meet a type that cannot hold one of them.
Value bare_constant(Graph& graph, const Tensor& numbers);

}  // namespace cotan
