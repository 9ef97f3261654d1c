// Cuts a template into text and the words of its tags.
#include "text/jinja/lexer.h"

#include <charconv>
#include <utility>

#include "text/checks.h"
#include "text/jinja/strings.h"

namespace cotan::text::jinja {
namespace {

using enum Lexeme::Kind;

bool is_digit(char32_t code) { return code >= '0' && code <= '9'; }
bool is_in_name(char32_t code) {
  return code == '_' || is_digit(code) || ((code | 0x20) >= 'a' && (code | 0x20) <= 'z');
}

/// With "\n" for each kind of line break, and without the last.
std::string with_plain_lines(std::string_view source) {
  std::string result;
  for (size_t at = 0; at < source.size(); ++at)
    if (!source.substr(at).starts_with("\r\n")) result += source[at] == '\r' ? '\n' : source[at];
  if (result.ends_with('\n')) result.pop_back();
  return result;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source) {}

  std::vector<Lexeme> run() {
    while (at_ < source_.size()) {
      size_t tag = at_;
      while (tag < source_.size() && !is_at(tag, "{{") && !is_at(tag, "{%") && !is_at(tag, "{#")) ++tag;
      add_text_before(tag);
      if (at_ < source_.size()) read_tag();
    }
    add(End, "the end");
    return std::move(lexemes_);
  }

 private:
  bool is_at(size_t place, std::string_view mark) const { return source_.substr(place).starts_with(mark); }
  char peek(size_t place) const { return place < source_.size() ? source_[place] : '\0'; }
  bool take(std::string_view mark) {
    const bool is_there = is_at(at_, mark);
    if (is_there) at_ += mark.size();
    return is_there;
  }
  void skip_space() { at_ = skip_forward(source_, at_, is_space); }

  int line() {
    for (; counted_ < at_; ++counted_) line_ += source_[counted_] == '\n';
    return line_;
  }
  void add(Lexeme::Kind kind, std::string_view text) { lexemes_.push_back({kind, std::string(text), line()}); }
  void expect(bool condition, std::string_view fault) { check_file(condition, "line {}: {}", line(), fault); }

  /// "{%-" takes all the white space before it, and "{%" and "{#" the indentation of a line that they start.
  void add_text_before(size_t tag) {
    std::string_view text = source_.substr(at_, tag - at_);
    const size_t trimmed = skip_backward(text, text.size(), is_space);
    if (peek(tag + 2) == '-') {
      text = text.substr(0, trimmed);
    } else if (tag < source_.size() && peek(tag + 2) != '+' && !is_at(tag, "{{")) {
      const size_t line_start = text.rfind('\n') + 1;
      const bool starts_line = line_start > 0 || at_ == 0 || source_[at_ - 1] == '\n';
      if (starts_line && trimmed <= line_start) text = text.substr(0, line_start);
    }
    if (!text.empty()) add(Text, text);
    at_ = tag;
  }

  /// "-%}" takes all the white space after it, and "%}" and "#}" a line break.
  bool take_closing(const std::string& closing) {
    if (take("-" + closing)) {
      skip_space();
      return true;
    }
    if (closing == "}}") return take(closing);
    return take("+" + closing) || take(closing + "\n") || take(closing);
  }

  /// Whether the tag here is only this word. If so, moves to its closing.
  bool take_lone_word(std::string_view word) {
    const size_t start = at_;
    if (take("{%-") || take("{%+") || take("{%")) {
      skip_space();
      if (take(word)) {
        skip_space();
        if (is_at(at_, "%}") || is_at(at_, "-%}") || is_at(at_, "+%}")) return true;
      }
    }
    at_ = start;
    return false;
  }

  void read_tag() {
    if (take_lone_word("raw")) return read_raw();
    const char kind = source_[at_ + 1];
    at_ += peek(at_ + 2) == '-' || peek(at_ + 2) == '+' ? 3 : 2;
    if (kind == '#') {
      for (; !take_closing("#}"); ++at_) expect(at_ < source_.size(), "a comment is not closed");
      return;
    }
    const std::string closing = kind == '{' ? "}}" : "%}";
    add(kind == '{' ? OpenOutput : OpenTag, "a tag");
    open_brackets_ = 0;
    for (skip_space(); open_brackets_ > 0 || !take_closing(closing); skip_space()) {
      expect(at_ < source_.size(), "a tag is not closed");
      read_word();
    }
    add(Close, closing);
  }

  void read_raw() {
    if (!take("%}")) take_closing("%}");
    const size_t start = at_;
    size_t tag = at_;
    for (; !take_lone_word("endraw"); tag = ++at_) expect(at_ < source_.size(), "\"raw\" is not closed");
    const size_t closing = std::exchange(at_, start);
    add_text_before(tag);
    at_ = closing;
    take_closing("%}");
  }

  void read_word() {
    const char first = source_[at_];
    if (first == '"' || first == '\'') return read_string();
    if (is_digit(first)) return read_number();
    if (const size_t end = skip_forward(source_, at_, is_in_name); end > at_) {
      add(Name, source_.substr(at_, end - at_));
      at_ = end;
      return;
    }
    for (const std::string_view sign : {"//", "**", "==", "!=", "<=", ">="})
      if (take(sign)) return add(Sign, sign);
    const std::string_view sign = character_at(source_, at_).in(source_);
    check_file(std::string_view("+-/*%~[](){}<>=.:|,").find(sign) != kNowhere, "line {}: \"{}\" is unexpected", line(),
               sign);
    open_brackets_ += (sign == "(" || sign == "[" || sign == "{") - (sign == ")" || sign == "]" || sign == "}");
    add(Sign, sign);
    ++at_;
  }

  void read_number() {
    const size_t start = at_;
    const auto skip_digits = [&] {
      while (is_digit(peek(at_)) || (peek(at_) == '_' && is_digit(peek(at_ + 1)))) ++at_;
    };
    skip_digits();
    const size_t integer_end = at_;
    if (source_[start - 1] != '.') {  // as in "pairs.0.1"
      if (is_digit(peek(at_ + 1)) && take(".")) skip_digits();
      const size_t exponent = at_ + (peek(at_ + 1) == '-' || peek(at_ + 1) == '+' ? 2 : 1);
      if ((peek(at_) | 0x20) == 'e' && is_digit(peek(exponent))) {
        at_ = exponent;
        skip_digits();
      }
    }
    std::string digits(source_.substr(start, at_ - start));
    std::erase(digits, '_');
    add(at_ == integer_end ? Integer : Real, digits);
  }

  void read_string() {
    const char quote = source_[at_++];
    std::string text;
    while (peek(at_) != quote) {
      expect(at_ < source_.size(), "a string is not closed");
      take("\\") ? text += read_escape() : text += source_[at_++];
    }
    ++at_;
    add(String, text);
  }

  /// As Python reads what follows a backslash.
  std::string read_escape() {
    constexpr std::string_view kLetters = "\\'\"abfnrtv", kMeanings = "\\'\"\a\b\f\n\r\t\v";
    if (take("\n")) return "";
    if (const size_t index = kLetters.find(peek(at_)); index != kNowhere) {
      ++at_;
      return {kMeanings[index]};
    }
    expect(peek(at_) != 'N', "cotan lacks the escape \\N");
    const size_t hex_digits = take("x") ? 2 : take("u") ? 4 : take("U") ? 8 : 0;
    const std::string_view digits = source_.substr(at_, hex_digits ? hex_digits : 3);
    uint32_t code = 0;
    const size_t size =
        std::from_chars(digits.data(), digits.data() + digits.size(), code, hex_digits ? 16 : 8).ptr - digits.data();
    expect(size >= hex_digits && code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF), "an escape is no character");
    at_ += size;
    return size > 0 ? to_utf8(code) : "\\";
  }

  std::string_view source_;
  size_t at_ = 0, counted_ = 0;
  int line_ = 1;
  int open_brackets_ = 0;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> split_into_lexemes(std::string_view source) { return Lexer(with_plain_lines(source)).run(); }

}  // namespace cotan::text::jinja
