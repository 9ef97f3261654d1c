// Lets an f32 graph read its frozen 16-bit weights as they are stored, so that hoisting keeps no wider copy.
#pragma once

#include <functional>

#include "cotan/graph.h"

namespace cotan {

/// Gives the f32 product of x [M, K] in f32 and weights [K, N] in f16 or bf16.
using NarrowProduct = std::function<Value(const Value& x, const Value& weights)>;

/// A `MatMul` that gives f32, whatever floats its operands are. Only a GPU's lowering takes one.
Value matmul_to_f32(const Value& left, const Value& right);

/// Rewrites the products and gathers that read such weights through a cast. No simplification may follow.
Graph keep_weights_narrow(Graph graph, const NarrowProduct& multiply = matmul_to_f32);

}  // namespace cotan
