// The second stage of a tokenizer: steps that cut a text into words, which no token crosses, and respell them.
#pragma once

#include <variant>

#include "text/pattern.h"

namespace cotan::text {

/// What SentencePiece writes for a space.
inline constexpr std::string_view kVisibleSpace = "\u2581";
inline constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
inline constexpr std::string_view kEachDigit = R"(\p{N})";

struct Words {
  std::string text;
  std::vector<Extent> words;  ///< None is empty.
  bool starts_input;          ///< Whether nothing came before `text`, not even a special token.
};

struct Split {
  /// What becomes of the matches. `Contiguous` isolates each run of them.
  enum class Behavior { Isolated, Removed, MergedWithPrevious, MergedWithNext, Contiguous };
  Pattern pattern;
  Behavior behavior = Behavior::Isolated;
  bool invert = false;  ///< Swaps the matches for what lies between them.
};

/// Writes `mark` for each space, and before the words that do not start with one.
struct MarkSpaces {
  enum class Before { Never, First, Always };
  std::string mark;
  Before before = Before::Always;
};
/// From "never", "first" or "always".
MarkSpaces::Before parse_prepend_scheme(std::string_view name);

/// Respells each byte in GPT-2's alphabet.
struct SpellBytes {};

using PreTokenizerStep = std::variant<Split, MarkSpaces, SpellBytes>;
using PreTokenizer = std::vector<PreTokenizerStep>;

Split split_on_white_space();
Split split_on_punctuation(Split::Behavior behavior = Split::Behavior::Isolated);

Words pre_tokenize(const PreTokenizer& pre_tokenizer, std::string_view text, bool starts_input);

}  // namespace cotan::text
