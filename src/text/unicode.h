// Classes of characters, cases, and the normal forms, from utf8proc's tables.
#pragma once

#include "text/traced_text.h"

namespace cotan::text {

bool is_white_space(char32_t code);
/// Letters, marks, digits and connectors: what `\w` matches.
bool is_word_character(char32_t code);
bool is_mark(char32_t code);
bool is_nonspacing_mark(char32_t code);
/// Controls, formats, and characters for private use.
bool is_control(char32_t code);

/// With no regard for the context, so a final sigma is not told apart.
std::string lowercase(char32_t code);

struct NormalForm {
  bool compatible = false;  ///< The K of NFKC and NFKD.
  bool composed = false;
};
/// Takes n log n time also on a long run of marks, where utf8proc's own takes n squared.
TracedText to_normal_form(const TracedText& text, NormalForm form);

}  // namespace cotan::text
