// The two ways in which vocabularies spell bytes.
#include "text/byte_level.h"

#include <fmt/core.h>

#include <array>
#include <charconv>

#include "text/utf8.h"

namespace cotan::text {
namespace {

/// The bytes that are visible in Latin-1 stand for themselves. The 68 others get U+0100 and up, in order.
struct Alphabet {
  static constexpr char32_t kEnd = 256 + 68;
  std::array<char32_t, 256> codes{};
  std::array<int16_t, kEnd> bytes{};

  constexpr Alphabet() {
    bytes.fill(-1);
    char32_t next = 256;
    for (int16_t byte = 0; byte < 256; ++byte) {
      const bool is_visible = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      codes[byte] = is_visible ? byte : next++;
      bytes[codes[byte]] = byte;
    }
  }
};
constexpr Alphabet kAlphabet;

}  // namespace

void append_in_alphabet(std::string_view bytes, std::string& spelling) {
  for (const uint8_t byte : bytes) {
    const char32_t code = kAlphabet.codes[byte];
    if (code >= 0x80) spelling += static_cast<char>(0xC0 | code >> 6);
    spelling += static_cast<char>(code >= 0x80 ? 0x80 | (code & 0x3F) : code);
  }
}

std::optional<std::string> bytes_from_alphabet(std::string_view spelling) {
  std::string bytes;
  for (const Character c : Characters(spelling)) {
    if (c.code >= Alphabet::kEnd || kAlphabet.bytes[c.code] < 0) return {};
    bytes += static_cast<char>(kAlphabet.bytes[c.code]);
  }
  return bytes;
}

std::string byte_token(uint8_t byte) { return fmt::format("<0x{:02X}>", byte); }

std::optional<uint8_t> byte_of_token(std::string_view spelling) {
  if (spelling.size() != 6 || !spelling.starts_with("<0x") || !spelling.ends_with('>')) return {};
  uint8_t byte = 0;
  return std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr == &spelling[5] ? std::optional(byte) : std::nullopt;
}

}  // namespace cotan::text
