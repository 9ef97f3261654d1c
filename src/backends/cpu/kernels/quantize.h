// Turns dense floats into bytes, and finds the coding that a dynamically quantized model gives them.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/integer_epilogue.h"

namespace cotan::cpu {

/// codes = saturate(round(x / scale) + zero_point), with a correctly rounded quotient and halves going to even. NaN
/// gets the lowest code.
void quantize_bytes(const float* x, int64_t count, const ByteCoding& coding, void* codes, int threads);

/// The same from x[batch, channels, pixels] to codes[batch, pixels, channels], for an image of a few channels.
void quantize_to_channels_last(const float* x, int64_t batch, int64_t channels, int64_t pixels,
                               const ByteCoding& coding, void* codes, int threads);

/// The least range that holds zero and all of x. Both ends are NaN if any element is.
ValueRange range_with_zero(const float* x, int64_t count, int threads);

}  // namespace cotan::cpu
