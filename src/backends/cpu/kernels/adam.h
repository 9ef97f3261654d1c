// The two passes of a training step that touch every weight: its gradient's norm, and Adam's update.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace cotan::cpu {

size_t squared_norm_scratch_bytes(int threads);
float squared_norm(const float* x, int64_t count, void* scratch, int threads);

/// g = gradient * clip + weight * penalty
/// next_mean = mean * keep_mean + g * take_mean
/// next_square = square * keep_square + g * g * take_square
/// next_weight = weight * decay - next_mean * rate / (sqrt(next_square) + epsilon)
struct AdamFactors {
  float clip, keep_mean, take_mean, keep_square, take_square, decay, rate, epsilon;
  std::optional<float> penalty;  ///< Not merely 0, since a weight may be infinite.
};

/// A result may be the very memory of an operand.
struct AdamArrays {
  const float *gradient, *weight, *mean, *square;
  float *next_weight, *next_mean, *next_square;
};

void adam_update(const AdamArrays& arrays, const AdamFactors& factors, int64_t count, int threads);

}  // namespace cotan::cpu
