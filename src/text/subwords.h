// The third stage of a tokenizer: the models that spell a word in tokens.
#pragma once

#include <variant>

#include "cotan/tokenizer.h"
#include "text/pre_tokenizer.h"
#include "text/vocabulary.h"

namespace cotan::text {

/// The tokens that a model may give. A vocabulary can hold "</s>" as an ordinary piece, which a text must not reach.
class Pieces {
 public:
  /// `barred` may be shorter than the vocabulary.
  Pieces(const Vocabulary& vocabulary, const std::vector<bool>& barred) : vocabulary_(vocabulary), barred_(barred) {}

  bool allows(int32_t token) const { return static_cast<size_t>(token) >= barred_.size() || !barred_[token]; }
  int32_t find(std::string_view spelling) const {
    const int32_t token = vocabulary_.find(spelling);
    return allows(token) ? token : kNoToken;
  }
  size_t longest() const { return vocabulary_.longest_spelling(); }

 private:
  const Vocabulary& vocabulary_;
  const std::vector<bool>& barred_;
};

/// What stands for a text that has no token: its bytes if they all have one, or else the unknown token.
struct Fallback {
  int32_t unknown = kNoToken;
  std::vector<int32_t> bytes;  ///< Empty, or a token for each byte.

  void use_bytes(const Vocabulary& vocabulary);
  bool has_bytes(std::string_view text) const;
  /// Throws if there is none.
  int32_t unknown_for(std::string_view text) const;
};

/// Two neighbours that become one token. The lowest rank goes first, and among equals the leftmost.
struct Merge {
  int32_t left = kNoToken, right = kNoToken;
  int32_t result = kNoToken;
  uint32_t rank = 0;
};

class MergeTable {
 public:
  /// With room for so many merges.
  explicit MergeTable(size_t capacity = 0);
  /// With the next rank. The token that they make lacks the `continuation` that `right` starts with.
  void add(std::string_view left, std::string_view right, const Vocabulary& vocabulary,
           std::string_view continuation = "");
  /// From "left right".
  void add_line(std::string_view line, const Vocabulary& vocabulary, std::string_view continuation = "");

  /// Its `result` is no token if they do not merge.
  const Merge& find(int32_t left, int32_t right) const { return slots_[slot_of(left, right)]; }
  std::vector<Merge> by_rank() const;

 private:
  size_t slot_of(int32_t left, int32_t right) const;

  std::vector<Merge> slots_;  ///< Open addressing, at most two thirds full.
  uint64_t multiplier_;
  uint32_t count_ = 0;
};

/// Byte-pair encoding: starts from the characters, and merges neighbours.
struct Bpe {
  MergeTable merges;
  /// SentencePiece's way, in place of `merges`: any neighbours that spell a token merge, the highest score first.
  std::vector<float> scores;
  Fallback fallback;  ///< With neither part, a character that has no token is left out.
  bool fuses_unknown = false;
  bool ignores_merges = false;  ///< For a word that is a token.
  std::string continuation;     ///< Before each piece but a word's first.
  std::string ending;           ///< After its last.
};

/// Takes the longest token again and again.
struct WordPiece {
  Fallback fallback;
  std::string continuation = "##";
  int64_t most_characters = 100;  ///< A longer word is unknown.
};

/// Takes the tokens whose scores have the highest sum.
struct Unigram {
  std::vector<double> scores;
  double lowest_score = 0;
  Fallback fallback;

  void set_scores(std::vector<double> all);
};

/// Takes only whole words.
struct WordLevel {
  Fallback fallback;
};

using SubwordModel = std::variant<Bpe, WordPiece, Unigram, WordLevel>;

void append_tokens(const Bpe& model, const Pieces& pieces, const Words& words, Tokens& tokens);
void append_tokens(const WordPiece& model, const Pieces& pieces, const Words& words, Tokens& tokens);
void append_tokens(const Unigram& model, const Pieces& pieces, const Words& words, Tokens& tokens);
void append_tokens(const WordLevel& model, const Pieces& pieces, const Words& words, Tokens& tokens);

}  // namespace cotan::text
