// A reader of JSON for tokenizers.
#include "text/json.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "text/checks.h"
#include "text/utf8.h"

namespace cotan::text {
namespace {

constexpr size_t kLargestText = 256 << 20;  // Gemma's tokenizer has 33 MB
constexpr size_t kMostValues = 16'000'000;  // and under two million values
constexpr int kDeepestValue = 64;
constexpr size_t kUsualBytesPerValue = 12;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

}  // namespace

/// The text ends with a NUL, which no rule accepts, so no rule needs to look for the end.
class JsonParser {
 public:
  JsonParser(std::vector<char>& text, std::vector<Json>& values)
      : begin_(text.data()), end_(&text.back()), at_(begin_), values_(values) {}

  void parse_document() {
    parse_value("", 0);
    skip_space();
    expect(at_ == end_, "the end");
  }

 private:
  void expect(bool is_there, std::string_view what) const {
    check_file(is_there, "it is not valid JSON: {} is expected at offset {}{}", what, at_ - begin_,
               at_ == end_ ? ", where it ends" : "");
  }

  void skip_space() {
    while (*at_ == ' ' || *at_ == '\n' || *at_ == '\r' || *at_ == '\t') ++at_;
  }

  bool take(std::string_view word) {
    if (!std::string_view(at_, end_).starts_with(word)) return false;
    at_ += word.size();
    return true;
  }

  bool take_sign(char sign) {
    skip_space();
    if (*at_ != sign) return false;
    ++at_;
    return true;
  }

  void parse_value(std::string_view key, int depth) {
    using enum Json::Kind;
    check_supported(depth <= kDeepestValue, "its values nest past the limit of {}", kDeepestValue);
    check_supported(values_.size() < kMostValues, "it has more values than the limit of {}", kMostValues);
    Json& value = values_.emplace_back();
    value.key_ = key.data();
    value.key_size_ = key.size();
    if (take_sign('{')) return parse_children(Object, '}', depth);
    if (take_sign('[')) return parse_children(Array, ']', depth);

    const char* start = at_;
    std::string_view text;
    if (*at_ == '"') {
      value.kind_ = String;
      text = parse_string();
    } else if (take("true") || take("false")) {
      value.kind_ = Boolean;
      text = {start, at_};
    } else if (!take("null")) {
      value.kind_ = Number;
      skip_number();
      text = {start, at_};
    }
    value.text_ = text.data();
    value.size_ = text.size();
  }

  void parse_children(Json::Kind kind, char closing, int depth) {
    const size_t parent = values_.size() - 1;
    uint32_t count = 0;
    for (; !take_sign(closing); ++count) {
      expect(count == 0 || take_sign(','), "a comma");
      std::string_view key = "";
      if (kind == Json::Kind::Object) {
        skip_space();
        expect(*at_ == '"', "a key");
        key = parse_string();
        expect(take_sign(':'), "a colon");
      }
      parse_value(key, depth + 1);
    }
    values_[parent].kind_ = kind;
    values_[parent].size_ = count;
    values_[parent].descendants_ = values_.size() - parent - 1;
  }

  void skip_digits(std::string_view what) {
    expect(is_digit(*at_), what);
    while (is_digit(*at_)) ++at_;
  }

  void skip_number() {
    take("-");
    if (take("Infinity") || take("NaN")) return;  // which Python writes into configurations
    skip_digits("a value");
    if (take(".")) skip_digits("a digit");
    if (take("e") || take("E")) {
      if (!take("+")) take("-");
      skip_digits("a digit");
    }
  }

  /// An escape is longer than what it stands for, so the result can overwrite it.
  std::string_view parse_string() {
    char* const start = ++at_;
    char* written = start;
    while (*at_ != '"') {
      if (static_cast<uint8_t>(*at_) < ' ') expect(false, "a closing quote");
      if (*at_ == '\\') {
        written = std::ranges::copy(parse_escape(), written).out;
      } else {
        *written++ = *at_++;
      }
    }
    ++at_;
    return {start, written};
  }

  std::string parse_escape() {
    constexpr std::string_view kLetters = "\"\\/bfnrt", kMeanings = "\"\\/\b\f\n\r\t";
    if (const size_t index = kLetters.find(at_[1]); index != kNowhere) {
      at_ += 2;
      return {kMeanings[index]};
    }
    const char32_t first = parse_unit();
    if (first < 0xD800 || first > 0xDFFF) return to_utf8(first);
    const char32_t second = parse_unit();
    expect(first < 0xDC00 && second >= 0xDC00 && second <= 0xDFFF, "a pair of surrogates");
    return to_utf8(0x10000 + ((first - 0xD800) << 10) + (second - 0xDC00));
  }

  char32_t parse_unit() {
    uint32_t unit = 0;
    expect(take("\\u") && end_ - at_ >= 4 && std::from_chars(at_, at_ + 4, unit, 16).ptr == at_ + 4, "an escape");
    at_ += 4;
    return unit;
  }

  char *begin_, *end_, *at_;
  std::vector<Json>& values_;
};

JsonDocument::JsonDocument(std::string_view text) {
  check_supported(text.size() <= kLargestText, "its {} bytes are past the limit of {}", text.size(), kLargestText);
  require_utf8(text, "it", ErrorKind::BadFile);
  text_.reserve(text.size() + 1);
  text_.assign(text.begin(), text.end());
  text_.push_back('\0');
  values_.reserve(std::min(text.size() / kUsualBytesPerValue, kMostValues));
  JsonParser(text_, values_).parse_document();
}

void Json::expect(Kind kind) const {
  static constexpr std::string_view kNames[] = {"null", "a boolean", "a number", "a string", "a list", "an object"};
  if (kind_ == kind) return;
  fail(ErrorKind::BadFile, "{} is {}, where {} is expected", key().empty() ? "a value" : fmt::format("\"{}\"", key()),
       kNames[static_cast<int>(kind_)], kNames[static_cast<int>(kind)]);
}

bool Json::boolean() const {
  expect(Kind::Boolean);
  return literal() == "true";
}

int64_t Json::integer() const {
  expect(Kind::Number);
  int64_t number = 0;
  const auto [end, fault] = std::from_chars(text_, text_ + size_, number);
  check_file(fault == std::errc() && end == text_ + size_, "\"{}\" is {}, where an integer is expected", key(),
             literal());
  return number;
}

double Json::real() const {
  expect(Kind::Number);
  const std::string_view text = literal();
  const size_t letter = std::min(text.find_first_of("eE"), text.size());
  int16_t stated = 0;
  if (letter < text.size()) std::from_chars(&text[letter + 1] + (text[letter + 1] == '+'), text_ + size_, stated);

  uint64_t digits = 0;
  int64_t exponent = stated;
  bool is_fraction = false;
  for (const char c : text.substr(0, letter)) {
    is_fraction |= c == '.';
    if (!is_digit(c)) continue;
    const bool fits = digits <= (UINT64_MAX - 9) / 10;
    if (fits) digits = digits * 10 + (c - '0');
    exponent += !fits - is_fraction;
  }
  const double scale = std::pow(10.0, std::abs(exponent)), whole = digits;
  const double size = exponent < 0 ? whole / scale : whole * scale;
  check_file(is_digit(text.back()) && std::isfinite(size), "{} is not a finite number", text);
  return text[0] == '-' ? -size : size;
}

std::string_view Json::string() const {
  expect(Kind::String);
  return literal();
}

const Json* Json::find(std::string_view name) const {
  const Json* found = nullptr;
  for (const Json& member : members())
    if (member.key() == name) found = &member;
  return found;
}

const Json& Json::operator[](std::string_view name) const {
  static const Json null;
  const Json* found = find(name);
  return found ? *found : null;
}

const Json& Json::at(std::string_view name) const {
  const Json* found = find(name);
  check_file(found, "\"{}\" is missing", name);
  return *found;
}

Json::Children Json::items() const {
  if (!is_null()) expect(Kind::Array);
  return Children(*this);
}

Json::Children Json::members() const {
  if (!is_null()) expect(Kind::Object);
  return Children(*this);
}

std::pair<const Json&, const Json&> Json::pair() const {
  check_file(items().size() == 2, "a list of {} is where a pair is expected", size_);
  auto cursor = items().begin();
  const Json& first = *cursor;
  ++cursor;
  return {first, *cursor};
}

}  // namespace cotan::text
