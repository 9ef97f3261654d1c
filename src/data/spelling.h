// The ways in which people spell one name or one label.
#pragma once

#include <string>
#include <string_view>

namespace cotan::data {

// All of these take valid UTF-8.

/// Without white space at either end.
std::string_view trimmed(std::string_view text);
/// In NFC, where an accent and its letter are one character.
std::string composed(std::string_view text);
/// What "Review text", "review_text" and "REVIEW-TEXT" have in common: NFKC in lower case, without white space,
/// invisible characters, commas, hyphens and underscores.
std::string folded(std::string_view text);
/// With "\n" for each "\r\n" and each "\r".
std::string with_plain_line_ends(std::string_view text);

/// In quotes, and cut short, for a message.
std::string excerpt(std::string_view text);

}  // namespace cotan::data
