// The special tokens round a text or a pair, and cutting what lies between them to fit a model.
#pragma once

#include "text/pipeline.h"

namespace cotan::text {

EncodedPair put_in_frame(const std::vector<FramePart>& frame, const Tokens& first, const Tokens& second,
                         bool add_special_tokens);

struct FittedInput {
  EncodedPair encoded;
  bool was_cut = false;
};
/// One text or two, in at most `limit` tokens with the whole frame. A pair loses the end of its longer text first.
FittedInput encode_within(const Tokenizer& tokenizer, std::span<const std::string> texts, int64_t limit);

/// The frame's tokens before a single text, such as <s>.
Tokens opening_tokens(const Tokenizer& tokenizer);

}  // namespace cotan::text
