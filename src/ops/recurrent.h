// The part of a recurrent layer that must go step by step. The inputs' product and the weights' gradients are ordinary
// matmuls around it, one for all steps.
//
//   Recurrent           (inputs [T, B, D, G * H], weights [D, G * H, H], biases [D, 2, G * H], initial [S, B, D, H],
//                        [lengths i32[B]]) -> states [T + S, B, D, H], record [T, B, D, R * H]
//   RecurrentBackward   (record, weights, the cotangent of the states, [lengths])
//                        -> the cotangents of `inputs`, of `initial`, and for a GRU of the weights' products
//
// There are T steps, B rows, D directions and H units. The states are the T hidden values, and then the last state:
// one result, so that one backward op serves every use of them. The biases are those of the inputs and of the weights'
// products. They and `initial` are in the accumulator type, as the state is from step to step.
//
//   Cell         G gates, in ONNX's order        S states         R blocks of the record
//   Tanh, Relu   candidate                       hidden           the new hidden value
//   Gru          keep, reset, candidate          hidden           the gates, what `reset` scales, the old hidden value
//   Lstm         admit, show, retain, candidate  hidden, memory   the gates, the old memory
//
// A GRU resets after its product. From a row's length on its state stands still, and its other results are zero.
#pragma once

#include "ops/op.h"

namespace cotan {

enum class RecurrentCell { Tanh, Relu, Gru, Lstm };

constexpr int gate_count(RecurrentCell cell) {
  return cell == RecurrentCell::Lstm ? 4 : cell == RecurrentCell::Gru ? 3 : 1;
}
constexpr int state_count(RecurrentCell cell) { return cell == RecurrentCell::Lstm ? 2 : 1; }
constexpr int record_blocks(RecurrentCell cell) { return gate_count(cell) == 1 ? 1 : 5; }

struct RecurrentAttributes {
  RecurrentCell cell;
  bool reverse = false;  ///< Whether the first direction goes from the last step to the first. A second one does.

  bool is_reversed(int64_t direction) const { return reverse || direction == 1; }
};
std::string describe(const RecurrentAttributes& layer);

/// The places of operands in either op.
inline constexpr size_t kRecurrentWeights = 1, kRecurrentBiases = 2, kRecurrentInitial = 3, kRecurrentCotangent = 2;
constexpr size_t lengths_operand(OpKind kind) { return kind == OpKind::Recurrent ? 4 : 3; }

struct RecurrentSizes {
  int64_t steps, rows, directions, width;
};
/// From the first two operands of either op.
inline RecurrentSizes recurrent_sizes(const Shape& first, const Shape& weights) {
  return {.steps = first[0], .rows = first[1], .directions = weights[0], .width = weights[2]};
}

struct RecurrentOperands {
  Value inputs, weights;
  Value biases;    ///< Null for zeros.
  Values initial;  ///< S of [D, B, H], each null for zeros.
  Value lengths;   ///< Of any integer type, or null.
};
struct RecurrentResults {
  Value hidden;  ///< [T, B, D, H]
  Values last;   ///< Like `initial`.
};
RecurrentResults recurrent(const RecurrentOperands& operands, const RecurrentAttributes& layer);

/// The `inputs` for x [T, B, I] and weights [D, G * H, I].
Value project_steps(const Value& x, const Value& weights);

}  // namespace cotan
