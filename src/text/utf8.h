// Checking UTF-8, walking over it, and writing it.
#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <string_view>

#include "cotan/error.h"

namespace cotan::text {

inline constexpr size_t kNowhere = std::string_view::npos;
inline constexpr std::string_view kReplacementCharacter = "\uFFFD";

/// Bytes of a text.
struct Extent {
  size_t begin, end;
  size_t size() const { return end - begin; }
  std::string_view in(std::string_view text) const { return text.substr(begin, size()); }
};

/// What some bytes start with: a character, the start of one at their end, or `size` bytes that cannot become one.
struct Sequence {
  enum class Kind { Whole, Unfinished, Broken } kind;
  size_t size;
};
Sequence first_sequence(std::string_view bytes);

/// Throws an error that calls the bytes `name`, and gives the place of the first wrong one.
void require_utf8(std::string_view bytes, std::string_view name, ErrorKind kind = ErrorKind::InvalidArgument);

std::string to_utf8(char32_t code);

// All that follows takes valid UTF-8.

struct Character : Extent {
  char32_t code;
};

inline bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

inline Character character_at(std::string_view text, size_t begin) {
  const auto lead = static_cast<uint8_t>(text[begin]);
  if (lead < 0x80) return {{begin, begin + 1}, lead};
  const size_t size = std::countl_one(lead);
  char32_t code = lead & (0x7F >> size);
  for (size_t i = 1; i < size; ++i) code = code << 6 | (text[begin + i] & 0x3F);
  return {{begin, begin + size}, code};
}

inline Character character_before(std::string_view text, size_t end) {
  while (is_continuation(text[--end])) continue;
  return character_at(text, end);
}

/// For a loop: `for (const Character c : Characters(text))`.
class Characters {
 public:
  explicit Characters(std::string_view text) : text_(text) {}

  Characters begin() const { return *this; }
  size_t end() const { return text_.size(); }
  Character operator*() const { return character_at(text_, at_); }
  void operator++() { at_ = character_at(text_, at_).end; }
  bool operator!=(size_t end) const { return at_ != end; }

 private:
  std::string_view text_;
  size_t at_ = 0;
};

size_t count_characters(std::string_view text);
bool is_ascii(std::string_view text);
/// As `text.find`, but in linear time whatever the two hold.
size_t find_part(std::string_view text, std::string_view part, size_t from = 0);

/// Where the run of characters that pass `test` ends, which starts at `at`.
template <class Test>
size_t skip_forward(std::string_view text, size_t at, const Test& test) {
  while (at < text.size() && test(character_at(text, at).code)) at = character_at(text, at).end;
  return at;
}

/// Where the run starts that ends at `at`.
template <class Test>
size_t skip_backward(std::string_view text, size_t at, const Test& test) {
  while (at > 0 && test(character_before(text, at).code)) at = character_before(text, at).begin;
  return at;
}

}  // namespace cotan::text
