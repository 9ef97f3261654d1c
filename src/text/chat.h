// Conversations as prompts.
#pragma once

#include "cotan/tokenizer.h"
#include "text/traced_text.h"

namespace cotan::text {

/// What `render_chat` gives, with the message that each byte came from.
TracedText render_traced(const Tokenizer& tokenizer, const std::vector<Message>& messages, const ChatOptions& options);

/// The tokens of that, or of a part of it.
Tokens encode_traced(const Tokenizer& tokenizer, const TracedText& prompt, const std::vector<Message>& messages);

/// Throws if the template passes over a system message, as Phi-3's first does.
void require_system_is_read(const Tokenizer& tokenizer, const std::vector<Message>& messages,
                            const ChatOptions& options);

}  // namespace cotan::text
