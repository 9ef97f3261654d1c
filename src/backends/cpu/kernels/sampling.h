// Drawing a token from each row of logits, as ops/sampling.h defines it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/platform.h"

namespace cotan::cpu {

struct SamplingSettings {
  float temperature, top_k, top_p, min_p, draw;
};

/// For one row. It is a multiple of a cache line, and usual settings touch little of it.
size_t sampling_scratch_bytes(int64_t vocabulary);

/// Whatever the settings are, the result is a token, or -1 for logits that give none.
int32_t sample_row(Isa isa, const float* logits, int64_t vocabulary, const SamplingSettings& settings, void* scratch);

}  // namespace cotan::cpu
