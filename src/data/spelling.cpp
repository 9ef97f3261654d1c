// The ways in which people spell one name or one label.
#include "data/spelling.h"

#include "text/unicode.h"

namespace cotan::data {

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(text::skip_forward(text, 0, text::is_white_space));
  return text.substr(0, text::skip_backward(text, text.size(), text::is_white_space));
}

std::string composed(std::string_view text) {
  return text::to_normal_form(text::TracedText(text), {.composed = true}).bytes();
}

std::string folded(std::string_view text) {
  const text::TracedText normal = text::to_normal_form(text::TracedText(text), {.compatible = true, .composed = true});
  std::string result;
  for (const text::Character c : text::Characters(normal.bytes())) {
    const bool joins_words = c.code == ',' || c.code == '-' || c.code == '_';
    if (!joins_words && !text::is_white_space(c.code) && !text::is_control(c.code)) result += text::lowercase(c.code);
  }
  return result;
}

std::string with_plain_line_ends(std::string_view text) {
  std::string result;
  for (size_t at; (at = text.find('\r')) != text::kNowhere;) {
    result.append(text.substr(0, at)) += '\n';
    text.remove_prefix(at + (text.substr(at + 1).starts_with('\n') ? 2 : 1));
  }
  result += text;
  return result;
}

std::string excerpt(std::string_view text) {
  constexpr size_t kMostBytes = 60;
  if (text.size() <= kMostBytes) return '"' + std::string(text) + '"';
  return '"' + std::string(text.substr(0, text::character_before(text, kMostBytes).begin)) + "...\"";
}

}  // namespace cotan::data
