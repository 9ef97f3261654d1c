// Conversations as prompts.
#pragma once

#include "cotan/tokenizer.h"
#include "text/traced_text.h"

namespace cotan::text {

/// What `render_chat` gives, with the message that each byte came from.
TracedText render_traced(const Tokenizer& tokenizer, const std::vector<Message>& messages, const ChatOptions& options);

}  // namespace cotan::text
