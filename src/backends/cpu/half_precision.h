// Where f16 and bf16 are kept on a processor that computes only in f32: in weights, which are read far more often than
// they are made, and not between one kernel and the next.
#pragma once

#include "cotan/session.h"

namespace cotan::cpu {

/// Makes every node that a lowering runs f32. Its results stay f32, as does whatever is computed from them, until they
/// are rounded for an output, an update, a cast, or an op that gives no floats, such as a comparison. Under `AutoMixed`
/// so are a matmul's operands.
///
/// It also moves casts from 16 bits to after a gather or a concat.
Graph widen_calls(Graph graph, PrecisionPolicy policy);

/// Rounds to `half` the frozen f32 weights of matmuls and convolutions, by a cast there and back.
Graph round_frozen_weights(const Graph& graph, DType half);

}  // namespace cotan::cpu
