// Tokenizers as the metadata of GGUF files.
#pragma once

#include "cotan/gguf.h"
#include "cotan/tokenizer.h"

namespace cotan {

/// In the error for a model that has none, which is otherwise like that for a broken one.
inline constexpr std::string_view kNoTokenizer = "it has no tokenizer";

/// From the keys `tokenizer.*`. Its errors name the key, and the caller adds the path.
Tokenizer tokenizer_from_gguf(const GgufMetadata& metadata);

/// Sets the keys `tokenizer.*`: vocabulary, merges or scores, special tokens and chat template. The vocabulary is
/// padded to the `rows` of the model's embedding, as llama.cpp requires. A tokenizer whose words llama.cpp would split
/// or merge otherwise throws `ErrorKind::Unsupported`, with the reason.
void add_tokenizer(GgufMetadata& metadata, const Tokenizer& tokenizer, int64_t rows);

}  // namespace cotan
