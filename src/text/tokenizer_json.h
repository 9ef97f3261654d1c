// The tokenizer.json of Hugging Face's `tokenizers` library.
#pragma once

#include "text/json.h"
#include "text/pipeline.h"

namespace cotan::text {

/// Its "truncation" and "padding" are left out: a text is never cut. Its errors name the part, and not the file.
Stages read_tokenizer_json(const Json& file);

// The parts that other files of a folder share with it.

/// From spellings to tokens.
Vocabulary read_vocabulary(const Json& vocabulary);
/// With no token yet.
AddedToken read_added_token(const Json& description);

}  // namespace cotan::text
