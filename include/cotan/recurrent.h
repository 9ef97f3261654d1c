// Recurrent layers, with PyTorch's equations and its layout of weights. Each is one op, however long the sequence is.
//
// x is [T, B, I]. `weights` are {weight_ih [G * H, I], weight_hh [G * H, H]}, and optionally bias_ih and bias_hh, each
// [G * H]. The G gates are i, f, g, o for an LSTM, and r, z, n for a GRU.
#pragma once

#include "cotan/graph.h"

namespace COTAN_PUBLIC cotan {

struct RecurrentOptions {
  Values reverse_weights;  ///< Of a second direction, which goes from the last step to the first.
  Value hidden, cell;  ///< The first state, each [D, B, H] for D directions. Null is zeros. Only an LSTM has a cell.
  Value lengths;       ///< Integers [B]. From its length on, a row's state stands still and its y is zero.
  bool batch_first = false;  ///< Whether x and y are [B, T, ...].
};
struct RecurrentOutputs {
  Value y;             ///< [T, B, D * H]
  Value hidden, cell;  ///< The last state.
};

RecurrentOutputs lstm(const Value& x, const Values& weights, const RecurrentOptions& options = {});
RecurrentOutputs gru(const Value& x, const Values& weights, const RecurrentOptions& options = {});
/// With tanh.
RecurrentOutputs rnn(const Value& x, const Values& weights, const RecurrentOptions& options = {});

}  // namespace cotan
