// What Python does to strings.
#include "text/jinja/strings.h"

#include <utf8proc.h>

#include "text/unicode.h"

namespace cotan::text::jinja {
namespace {

bool breaks_line(char32_t code) {
  return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 || code == 0x2028 ||
         code == 0x2029;
}

bool has_case(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

/// Those that become several letters, as "ß" becomes "SS", also fold to several.
std::string uppercase(char32_t code, bool only_first) {
  constexpr int kLongestFolding = 3;
  const auto point = static_cast<int32_t>(code);
  int32_t parts[kLongestFolding];
  const auto count = utf8proc_decompose_char(point, parts, kLongestFolding, UTF8PROC_CASEFOLD, nullptr);
  if (count == 1 || utf8proc_category(point) == UTF8PROC_CATEGORY_LU)
    return to_utf8(only_first ? utf8proc_totitle(point) : utf8proc_toupper(point));
  std::string result;
  for (int i = 0; i < count; ++i) result += to_utf8(only_first && i > 0 ? parts[i] : utf8proc_toupper(parts[i]));
  return result;
}

/// The places of up to `most` separators, from left to right.
std::vector<Extent> find_separators(std::string_view text, std::string_view separator, int64_t most) {
  std::vector<Extent> found;
  for (size_t at = 0; std::ssize(found) != most && (at = find_part(text, separator, at)) != kNowhere;) {
    found.push_back({at, at + separator.size()});
    at =
        separator.empty() && at < text.size() ? character_at(text, at).end : at + std::max<size_t>(separator.size(), 1);
  }
  return found;
}

std::vector<Extent> find_last_separators(std::string_view text, std::string_view separator, int64_t most) {
  std::vector<Extent> found =
      find_separators(std::string(text.rbegin(), text.rend()), std::string(separator.rbegin(), separator.rend()), most);
  for (Extent& extent : found) extent = {text.size() - extent.end, text.size() - extent.begin};
  std::ranges::reverse(found);
  return found;
}

std::vector<Extent> words_of(std::string_view text, int64_t most, bool from_right) {
  std::vector<Extent> words;
  for (size_t at = 0; (at = skip_forward(text, at, is_space)) < text.size(); at = words.back().end)
    words.push_back({at, skip_forward(text, at, [](char32_t code) { return !is_space(code); })});
  if (most < 0 || most >= std::ssize(words)) return words;
  if (from_right) words.erase(words.begin(), words.end() - most - 1);
  words.resize(most + 1);
  from_right ? words.front().begin = 0 : words.back().end = text.size();
  return words;
}

}  // namespace

bool is_space(char32_t code) { return is_white_space(code) || (code >= 0x1C && code <= 0x1F); }

bool is_decimal(char32_t code) { return utf8proc_category(static_cast<int32_t>(code)) == UTF8PROC_CATEGORY_ND; }

TracedText strip(const TracedText& text, const Value& characters, Ends ends, Budget& budget) {
  const auto is_stripped = [&](char32_t code) {
    if (characters.is(Value::Kind::None)) return is_space(code);
    budget.handle_bytes(std::ssize(characters.bytes()));
    return characters.bytes().find(to_utf8(code)) != kNowhere;
  };
  const size_t begin = ends == Ends::Right ? 0 : skip_forward(text.bytes(), 0, is_stripped);
  const size_t end = ends == Ends::Left ? text.size() : skip_backward(text.bytes(), text.size(), is_stripped);
  return text.slice({begin, std::max(begin, end)});
}

Values split(const TracedText& text, const Value& separator, int64_t most, bool from_right, Budget& budget) {
  Values parts;
  const auto add = [&](Extent part) {
    budget.step(2);
    parts.emplace_back(text.slice(part));
  };
  if (separator.is(Value::Kind::None)) {
    std::ranges::for_each(words_of(text.bytes(), most, from_right), add);
    return parts;
  }
  require(!separator.bytes().empty(), "the separator is empty");
  size_t done = 0;
  for (const Extent found :
       (from_right ? find_last_separators : find_separators)(text.bytes(), separator.bytes(), most)) {
    add({done, found.begin});
    done = found.end;
  }
  add({done, text.size()});
  return parts;
}

Values split_lines(const TracedText& text, bool keeps_ends, Budget& budget) {
  const std::string_view bytes = text.bytes();
  Values lines;
  for (size_t begin = 0, next = 0; begin < bytes.size(); begin = next) {
    budget.step(2);
    const size_t end = skip_forward(bytes, begin, [](char32_t code) { return !breaks_line(code); });
    next = end == bytes.size() ? end : character_at(bytes, end).end + bytes.substr(end).starts_with("\r\n");
    lines.emplace_back(text.slice({begin, keeps_ends ? next : end}));
  }
  return lines;
}

TracedText replace(const TracedText& text, std::string_view old, const TracedText& content, int64_t most,
                   Budget& budget) {
  TracedText result;
  size_t done = 0;
  for (const Extent found : find_separators(text.bytes(), old, most)) {
    result.append(text, {done, found.begin});
    result.append(content);
    budget.check_size(result.size());
    done = found.end;
  }
  result.append(text, {done, text.size()});
  return result;
}

TracedText with_case(const TracedText& text, Case style, Budget& budget) {
  const std::string_view bytes = text.bytes();
  budget.step(std::ssize(bytes));
  TracedText result;
  char32_t previous = ' ';
  for (const Character c : Characters(bytes)) {
    const bool opens_word = is_space(previous) || std::u32string_view(U"-({[<").find(previous) != kNowhere;
    const bool is_upper = style == Case::Upper || (style == Case::Capital && c.begin == 0) ||
                          (style == Case::Title && !has_case(previous)) || (style == Case::TitleWords && opens_word);
    const bool is_final_sigma =
        c.code == U'Σ' && has_case(previous) && (c.end == bytes.size() || !has_case(character_at(bytes, c.end).code));
    const std::string lower = is_final_sigma ? "ς" : lowercase(c.code);
    result.append(is_upper ? uppercase(c.code, style == Case::Capital || style == Case::Title) : lower,
                  text.origin(c.begin));
    previous = c.code;
  }
  return result;
}

TracedText escape_html(const TracedText& text) {
  constexpr std::string_view kSigns = "&<>'\"", kEntities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  TracedText result;
  for (const Character c : Characters(text.bytes())) {
    const size_t index = kSigns.find(c.in(text.bytes()));
    result.append(index == kNowhere ? c.in(text.bytes()) : kEntities[index], text.origin(c.begin));
  }
  return result;
}

}  // namespace cotan::text::jinja
