// What Python does to strings. Each byte of a result keeps the origin of the byte that it came from.
#pragma once

#include "text/jinja/budget.h"
#include "text/jinja/value.h"

namespace cotan::text::jinja {

/// As `str.isspace`.
bool is_space(char32_t code);
/// As `str.isdecimal`.
bool is_decimal(char32_t code);

enum class Ends { Left = 1, Right = 2, Both = 3 };
/// With `characters` none, of white space.
TracedText strip(const TracedText& text, const Value& characters, Ends ends, Budget& budget);

/// A negative `most` is no limit. With `separator` none, at runs of white space.
Values split(const TracedText& text, const Value& separator, int64_t most, bool from_right, Budget& budget);
Values split_lines(const TracedText& text, bool keeps_ends, Budget& budget);
TracedText replace(const TracedText& text, std::string_view old, const TracedText& content, int64_t most,
                   Budget& budget);

enum class Case {
  Lower,
  Upper,
  Capital,     ///< Only the first character is upper case.
  Title,       ///< `str.title`: each that follows no letter.
  TitleWords,  ///< Jinja's filter: each that follows a space, a hyphen or an opening bracket.
};
TracedText with_case(const TracedText& text, Case style, Budget& budget);

TracedText escape_html(const TracedText& text);

}  // namespace cotan::text::jinja
