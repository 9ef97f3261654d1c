// The way back, from the spellings of tokens to text. Each step takes one token at a time, so that decoding a whole
// text and streaming it are the same code.
#pragma once

#include <variant>

#include "text/normalizer.h"

namespace cotan::text {

/// From GPT-2's alphabet.
struct JoinBytes {};
/// From tokens such as "<0x0A>".
struct JoinByteTokens {};

/// Puts a space before each token, but the first and those that start with `continuation`.
struct JoinWords {
  std::optional<std::string> continuation;
  bool tidies = false;  ///< No space before a full stop, and the like.
};

/// A token that ends with `ending` ends a word.
struct EndWords {
  std::string ending;
};

struct UnmarkSpaces {
  std::string mark;
  bool skips_first;  ///< The marks of the first token stand for nothing.
};

/// Takes a character off each token, up to so many times.
struct StripTokens {
  std::string character;
  int64_t left, right;
};

/// The same, off the start of the whole text.
struct StripText {
  std::string character;
  int64_t count;
};

using DetokenizerStep =
    std::variant<JoinBytes, JoinByteTokens, JoinWords, EndWords, UnmarkSpaces, StripTokens, StripText, Replace>;
using Detokenizer = std::vector<DetokenizerStep>;

/// One text on its way through a detokenizer, which must outlive it.
class Decoding {
 public:
  explicit Decoding(const Detokenizer& steps) : steps_(&steps), memories_(steps.size()) {}

  /// The whole characters that this token settles.
  std::string push(std::string_view spelling) { return pass(std::string(spelling), 0); }
  std::string finish();

  /// What a step keeps between tokens.
  struct Memory {
    bool has_started = false;
    bool owes_space = false;
    int64_t stripped = 0;
    std::string unfinished;  ///< The first bytes of a character.
  };

 private:
  std::string pass(std::string piece, size_t first_step);

  const Detokenizer* steps_;
  std::vector<Memory> memories_;
};

}  // namespace cotan::text
