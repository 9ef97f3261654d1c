// Which tokens end a reply, as a GGUF file says it.
#pragma once

#include "cotan/gguf.h"
#include "cotan/tokenizer.h"

namespace cotan::models {

// Errors name the key, and the caller adds the path.

/// Those that the metadata names, and those of the vocabulary that are spelled as the end of a turn or of a text.
Tokens end_tokens_of(const GgufMetadata& metadata);

/// For metadata that has its tokenizer, if there is one. Throws if there are more end tokens than keys for them.
void add_end_tokens(GgufMetadata& metadata, const Tokens& tokens);

}  // namespace cotan::models
