// The first pass over rows, which checks every one and keeps its facts.
#pragma once

#include "data/corpus.h"

namespace cotan::data {

struct Row {
  std::vector<Example> examples;  ///< One, but for the next token, where it may be none or several.
  uint64_t key = 0;               ///< A hash of its inputs.
  bool was_cut = false;
};
using RowReader = std::function<Row(int64_t row)>;

/// Gives the corpus, which has its `place`, the facts, the way to read, and remarks on what was cut.
void survey(int64_t rows, RowReader read_row, const Pipeline& model, Corpus& corpus);

/// Sets `longest_row`, given the facts. Throws if the model cannot take the longest example.
void settle_longest_row(const Pipeline& model, Corpus& corpus);

}  // namespace cotan::data
