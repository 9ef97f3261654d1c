// Lays out the values of a JSON text in one array.
#include "text/json.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "text/checks.h"
#include "text/utf8.h"

namespace cotan::text {
namespace {

constexpr size_t kLargestText = 256 << 20;  // Gemma's tokenizer has 33 MB
constexpr size_t kMostValues = 16'000'000;  // and under two million values
constexpr size_t kDeepestValue = 64;
constexpr size_t kUsualBytesPerValue = 12;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

}  // namespace

/// Takes the events of nlohmann-json's parser.
class JsonBuilder {
 public:
  JsonBuilder(std::vector<char>& text, std::vector<Json>& values) : text_(text), values_(values) {}

  bool null() { return add(Json::Kind::Null); }
  bool boolean(bool value) { return add(Json::Kind::Boolean, value ? "true" : "false"); }
  bool number_integer(int64_t value) { return add(Json::Kind::Number, std::to_string(value)); }
  bool number_unsigned(uint64_t value) { return add(Json::Kind::Number, std::to_string(value)); }
  bool number_float(double /*value*/, std::string literal) {
    const size_t point = literal.find_first_not_of("0123456789+-eE");  // which comes as the locale's
    if (point != std::string::npos) literal[point] = '.';
    return add(Json::Kind::Number, literal);
  }
  bool string(const std::string& value) { return add(Json::Kind::String, value); }
  static bool binary(const nlohmann::json::binary_t& /*value*/) { return false; }

  bool key(const std::string& name) {
    key_ = keep(name);
    return true;
  }
  bool start_object(size_t /*size*/) { return open(Json::Kind::Object); }
  bool start_array(size_t /*size*/) { return open(Json::Kind::Array); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  static bool parse_error(size_t offset, const std::string& /*token*/, const std::exception& /*error*/) {
    fail(ErrorKind::BadFile, "it is not valid JSON, at offset {}", offset - 1);
  }

 private:
  /// What is kept is no longer than it was written, so the buffer never moves.
  std::string_view keep(std::string_view text) {
    text_.insert(text_.end(), text.begin(), text.end());
    return {text_.data() + text_.size() - text.size(), text.size()};
  }

  bool add(Json::Kind kind, std::string_view text = {}) {
    check_supported(open_.size() <= kDeepestValue, "its values nest past the limit of {}", kDeepestValue);
    check_supported(values_.size() < kMostValues, "it has more values than the limit of {}", kMostValues);
    if (!open_.empty()) ++values_[open_.back()].size_;
    Json& value = values_.emplace_back();
    value.kind_ = kind;
    value.text_ = keep(text).data();
    value.size_ = text.size();
    value.key_ = key_.data();
    value.key_size_ = std::exchange(key_, "").size();
    return true;
  }

  bool open(Json::Kind kind) {
    add(kind);
    open_.push_back(values_.size() - 1);
    return true;
  }

  bool close() {
    values_[open_.back()].descendants_ = values_.size() - open_.back() - 1;
    open_.pop_back();
    return true;
  }

  std::vector<char>& text_;
  std::vector<Json>& values_;
  std::vector<size_t> open_;  ///< The arrays and objects that have not ended.
  std::string_view key_ = "";
};

JsonDocument::JsonDocument(std::string_view text) {
  check_supported(text.size() <= kLargestText, "its {} bytes are past the limit of {}", text.size(), kLargestText);
  require_utf8(text, "it", ErrorKind::BadFile);
  text_.reserve(text.size());
  values_.reserve(std::min(text.size() / kUsualBytesPerValue, kMostValues));
  JsonBuilder builder(text_, values_);
  nlohmann::json::sax_parse(text, &builder);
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
  check_file(std::isfinite(size), "{} is not a finite number", text);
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

std::string json_text(std::string_view text) {
  require_utf8(text, "a text for JSON");
  return nlohmann::json(text).dump();
}

}  // namespace cotan::text
