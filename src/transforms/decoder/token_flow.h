// Where the tokens of a prompt lie in each value of its probe, and which of them its attentions show to each other.
#pragma once

#include "transforms/decoder/probe.h"

namespace cotan::decoder {

/// What a value has to do with the prompt. Where two meet, the later kind wins.
struct Source {
  enum Kind { Nothing, Positions, EachToken, LastToken, Mixed };
  Kind kind = Nothing;
  int64_t stride = 0;          ///< `EachToken`: element i, in row-major order, is of token i / stride % tokens.
  const Node* node = nullptr;  ///< Where the tokens stopped being apart.
};

struct TokenFlow {
  ValueMap<Source> sources;
  Ints windows;  ///< For each attention, how many tokens the last one sees.
};
/// For a raised probe of one row and one output. Throws unless its tokens meet only in causal attentions. They may
/// share the scale of a dynamic quantization, which changes only the rounding.
TokenFlow follow_tokens(const Graph& prompt);

/// The axis that holds so many tokens at that stride, perhaps among other things.
std::optional<int64_t> token_axis(const Shape& shape, int64_t stride, int64_t tokens);

}  // namespace cotan::decoder
