// The first stage of a tokenizer: steps that rewrite the text.
#pragma once

#include <variant>

#include "text/character_map.h"
#include "text/pattern.h"
#include "text/unicode.h"

namespace cotan::text {

/// The steps that look at one character at a time.
enum class EachCharacter {
  Lowercase,
  DropMarks,
  DropNonspacingMarks,
  Clean,          ///< Drops controls, and makes all white space plain.
  PadIdeographs,  ///< Puts a space on either side.
};

struct Trim {
  bool left, right;
};

struct Replace {
  Pattern pattern;
  std::string content;
};

/// To a text that is not empty.
struct Prepend {
  std::string content;
};

using NormalizerStep = std::variant<EachCharacter, NormalForm, Trim, Replace, Prepend, CharacterMap>;
using Normalizer = std::vector<NormalizerStep>;

struct BertSettings {
  bool clean = true;
  bool pad_ideographs = true;
  bool strip_accents = true;
  bool lowercase = true;
};
Normalizer bert_normalizer(const BertSettings& settings);

TracedText normalize(const Normalizer& normalizer, TracedText text);
TracedText replace_all(const Replace& replace, const TracedText& text);

}  // namespace cotan::text
