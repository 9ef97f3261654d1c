// Texts, completions and chats, as the tokens that a model is fed and taught.
#pragma once

#include "data/corpus.h"

namespace cotan::data {

/// What one row gives.
struct Encoded {
  std::vector<Sequence> sequences;
  bool was_cut = false;
};

/// Safe to share between threads. Its errors do not name the row.
class TextEncoder {
 public:
  TextEncoder(const Corpus& corpus, const Pipeline& model);

  /// One text, or two as one input.
  Encoded input(std::vector<std::string> texts) const;

  // These are for the next token. They give no sequence that the limit has left nothing to learn from.

  Encoded text(std::string_view text) const;
  /// As `cotan generate` would ask: in the chat template, if the model has one.
  Encoded completion(const std::string& prompt, const std::string& answer) const;
  /// Teaches the assistant's messages from `first_taught` on. An answer goes on from the sequence of the one before if
  /// its prompt does. Where a template rewrites earlier turns, it starts another.
  Encoded chat(const std::vector<Message>& messages, size_t first_taught = 0) const;

 private:
  int32_t end_token() const;
  Encoded cut(std::vector<Sequence> sequences) const;

  Tokenizer tokenizer_;
  int64_t limit_;
  bool lowers_case_;
  Tokens end_tokens_;
};

/// The model's end tokens that its tokenizer can spell. The first is the one to end a text with.
Tokens end_tokens_of(const Pipeline& model);

}  // namespace cotan::data
