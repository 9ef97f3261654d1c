// Softmax and cross-entropy over the last axis of a dense [rows, columns] matrix. A result may replace an operand of
// the same shape.
#pragma once

#include <cstdint>

namespace cotan::cpu {

void softmax(int64_t rows, int64_t columns, const float* x, float* y, int threads);
void softmax_backward(int64_t rows, int64_t columns, const float* y, const float* dy, float* dx, int threads);

/// Whether a row counts towards the loss. Throws for a label that is neither a class nor ignored.
bool is_labelled(int64_t label, int64_t classes, int64_t ignore_index);

/// A row labelled `ignore_index` has zero loss and gradient. Any other label outside [0, classes) throws.
struct CrossEntropy {
  int64_t rows, classes, ignore_index;
  const float* logits;
  const int64_t* labels;
};

/// Each result has one value per row, and the probabilities are exp((logits - shift) - log_sum).
void cross_entropy(const CrossEntropy& problem, float* loss, float* shift, float* log_sum, int threads);
void cross_entropy_backward(const CrossEntropy& problem, const float* shift, const float* log_sum, const float* dloss,
                            float* dlogits, int threads);

}  // namespace cotan::cpu
