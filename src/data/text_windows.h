// A text file, as windows of tokens for a decoder.
#pragma once

#include "data/corpus.h"

namespace cotan::data {

/// Gives the corpus an example for each window. Every token but the first is predicted once, and then the end token.
void cut_into_windows(const Table& text, std::optional<int64_t> max_length, const Pipeline& model, Corpus& corpus);

}  // namespace cotan::data
