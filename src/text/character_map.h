// SentencePiece's compiled rules of normalization, which a tokenizer.json calls "Precompiled".
#pragma once

#include <optional>

#include "text/traced_text.h"

namespace cotan::text {

class CharacterMap {
 public:
  CharacterMap() = default;
  /// From the size of a trie as a u32, the trie, and the replacements, each ended by a NUL.
  explicit CharacterMap(std::string_view bytes);

  TracedText apply(const TracedText& text) const;

 private:
  /// For the shortest start of `key` that has one.
  std::optional<std::string_view> replacement(std::string_view key) const;
  void map_grapheme(const TracedText& text, Extent grapheme, TracedText& result) const;

  std::vector<uint32_t> trie_;
  std::string replacements_;
};

}  // namespace cotan::text
