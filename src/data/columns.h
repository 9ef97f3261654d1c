// Which of a table's columns a model reads, and which it predicts.
#pragma once

#include "data/corpus.h"

namespace cotan::data {

struct Columns {
  /// What the inputs of a row are.
  enum class Form {
    Numbers,
    Input,       ///< One text, or two that make one input.
    Candidates,  ///< An anchor, its match, and perhaps a text that is no match.
    // These are for the next token.
    Text,
    Completion,  ///< A prompt, and what follows it.
    Chat,
  };

  Form form;
  std::vector<size_t> inputs, targets;
};

/// By the options, or else by what the model was tuned on, or else by the table, where that leaves no doubt.
/// It adds a remark on the columns that it left out by its own choice.
Columns choose_columns(const Table& table, const Pipeline& model, const DataOptions& options, Corpus& corpus);

std::vector<std::string> names_of(const std::vector<NumberColumn>& columns);
/// Whether most of the cells, of those that are not empty, are numbers. A typo does not change that.
bool holds_numbers(const Table& table, size_t column);
/// Whether a cell is meant as a list of messages.
bool is_conversation(std::string_view cell);
inline bool is_ascii_letter(char c) { return (c | 0x20) >= 'a' && (c | 0x20) <= 'z'; }

}  // namespace cotan::data
