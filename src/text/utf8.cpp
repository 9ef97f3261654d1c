// Checking UTF-8, walking over it, and writing it.
#include "text/utf8.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>

#include "ir/fail.h"

namespace cotan::text {

Sequence first_sequence(std::string_view bytes) {
  using enum Sequence::Kind;
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {Whole, 1};
  if (lead < 0xC2 || lead > 0xF4) return {Broken, 1};
  // The range of the second byte rules out overlong forms, surrogates, and what lies past U+10FFFF.
  const uint8_t lowest = lead == 0xE0 ? 0xA0 : (lead == 0xF0 ? 0x90 : 0x80);
  const uint8_t highest = lead == 0xED ? 0x9F : (lead == 0xF4 ? 0x8F : 0xBF);
  const size_t size = std::countl_one(lead);
  for (size_t i = 1; i < size; ++i) {
    if (i == bytes.size()) return {Unfinished, i};
    const auto byte = static_cast<uint8_t>(bytes[i]);
    if (i == 1 ? byte < lowest || byte > highest : !is_continuation(bytes[i])) return {Broken, i};
  }
  return {Whole, size};
}

void require_utf8(std::string_view bytes, std::string_view name, ErrorKind kind) {
  for (size_t at = 0; at < bytes.size();) {
    if (static_cast<uint8_t>(bytes[at]) < 0x80) {
      ++at;
      continue;
    }
    const Sequence sequence = first_sequence(bytes.substr(at));
    if (sequence.kind != Sequence::Kind::Whole) {
      fail(kind, "{} is not UTF-8: the byte 0x{:02X} at offset {}, in line {}, starts no character", name,
           static_cast<uint8_t>(bytes[at]), at, std::ranges::count(bytes.substr(0, at), '\n') + 1);
    }
    at += sequence.size;
  }
}

std::string to_utf8(char32_t code) {
  uint8_t bytes[4];
  const size_t size = utf8proc_encode_char(static_cast<int32_t>(code), bytes);
  return {reinterpret_cast<const char*>(bytes), size};
}

size_t count_characters(std::string_view text) { return text.size() - std::ranges::count_if(text, is_continuation); }

bool is_ascii(std::string_view text) {
  return std::ranges::all_of(text, [](uint8_t byte) { return byte < 0x80; });
}

size_t find_part(std::string_view text, std::string_view part, size_t from) {
  if (from > text.size() || part.size() > text.size() - from) return kNowhere;
  if (part.empty()) return from;
  const void* found = memmem(text.data() + from, text.size() - from, part.data(), part.size());
  return found ? static_cast<const char*>(found) - text.data() : kNowhere;
}

}  // namespace cotan::text
