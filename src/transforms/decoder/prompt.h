// Whether a decoder does with a prompt what it would do with its tokens one by one.
#pragma once

#include "transforms/decoder/token_step.h"

namespace cotan::decoder {

/// Throws, with the cause, unless the tokens of a prompt get the step's positions, and meet only in causal attentions
/// with the step's windows. They may share the scale of a dynamic quantization, which changes only the rounding.
void check_prompt(const Model& model, const TokenStep& step);

}  // namespace cotan::decoder
