// Cuts a template into text and the words of its tags, and takes away the white space that Jinja does.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace cotan::text::jinja {

struct Lexeme {
  enum class Kind { Text, OpenOutput, OpenTag, Close, Name, String, Integer, Real, Sign, End };
  Kind kind;
  std::string text;  ///< Of a string, what it stands for.
  int line;
};

/// The last is `End`.
std::vector<Lexeme> split_into_lexemes(std::string_view source);

}  // namespace cotan::text::jinja
