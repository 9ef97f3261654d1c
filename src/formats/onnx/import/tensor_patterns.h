// Recognising, from their values alone, float tensors that were computed by a formula or copied rather than learnt.
// Each test gives up at the first element that does not fit, so real weights cost next to nothing.
#pragma once

#include "cotan/tensor.h"

namespace cotan::onnx {

bool is_uniform(const Tensor& tensor);

/// Zeros mixed with one other value: 1 to multiply by, or a large negative number to add.
bool is_mask(const Tensor& tensor);

/// Row i of each column is sin(i w) or cos(i w), as in rotary and sinusoidal position tables.
bool is_sinusoid_table(const Tensor& tensor);

/// A hash of a matrix's shape and a sample of its elements, which a transposed copy shares.
uint64_t matrix_fingerprint(const Tensor& matrix);

}  // namespace cotan::onnx
