// The tokens that a model should write after a prompt.
#pragma once

#include "cotan/tokenizer.h"

namespace cotan::text {

/// The prompt is what a `Generator` would feed, and the answer ends in a token that makes it stop.
struct Exchange {
  Tokens prompt, answer;
};

/// The last message is the answer. Its turn ends as the template ends it, at one of `end_tokens`, or else the first of
/// those is added.
Exchange encode_exchange(const Tokenizer& tokenizer, const std::vector<Message>& messages, const Tokens& end_tokens);

/// The tokens that write `text` after those of `before`, with no frame.
Tokens encode_after(const Tokenizer& tokenizer, std::string_view before, std::string_view text);

}  // namespace cotan::text
