// SentencePiece's compiled rules of normalization, applied as the `tokenizers` library does: by graphemes.
#include "text/character_map.h"

#include <utf8proc.h>

#include <cstring>

#include "text/checks.h"

namespace cotan::text {
namespace {

constexpr size_t kLongestWholeGrapheme = 5;  // longer ones are mapped a character at a time

// The trie is a double array: a node's child lies at the node's base, xor the byte. Each is 32 bits:
//
//   inner node   0 | offset to its base (21) | offset is in 256s (1) | has a leaf (1) | byte (8)
//   leaf         1 | where its replacement starts (31)
constexpr uint32_t kIsLeaf = 1U << 31;
uint32_t offset_of(uint32_t node) { return node >> 10 << (node & 0x200 ? 8 : 0); }
bool has_leaf(uint32_t node) { return node & 0x100; }
bool is_reached_by(uint32_t node, uint8_t byte) { return (node & (kIsLeaf | 0xFF)) == byte; }

}  // namespace

CharacterMap::CharacterMap(std::string_view bytes) {
  if (bytes.empty()) return;
  uint32_t trie_bytes = 0;
  check_file(bytes.size() >= sizeof trie_bytes, "the map of characters is cut short");
  std::memcpy(&trie_bytes, bytes.data(), sizeof trie_bytes);
  bytes.remove_prefix(sizeof trie_bytes);
  check_file(trie_bytes > 0 && trie_bytes % sizeof(uint32_t) == 0 && trie_bytes <= bytes.size(),
             "the map of characters has {} bytes, and claims a trie of {}", bytes.size(), trie_bytes);
  trie_.resize(trie_bytes / sizeof(uint32_t));
  std::memcpy(trie_.data(), bytes.data(), trie_bytes);
  replacements_ = bytes.substr(trie_bytes);
  require_utf8(replacements_, "the map of characters", ErrorKind::BadFile);
}

std::optional<std::string_view> CharacterMap::replacement(std::string_view key) const {
  size_t base = offset_of(trie_[0]);
  for (const uint8_t byte : key) {
    const size_t child = base ^ byte;
    if (byte == 0 || child >= trie_.size() || !is_reached_by(trie_[child], byte)) break;
    base = child ^ offset_of(trie_[child]);
    if (!has_leaf(trie_[child])) continue;
    const size_t start = base < trie_.size() ? trie_[base] & ~kIsLeaf : kNowhere;
    check_file(start < replacements_.size() && !is_continuation(replacements_[start]),
               "the tokenizer's map of characters is damaged");
    return replacements_.c_str() + start;
  }
  return {};
}

void CharacterMap::map_grapheme(const TracedText& text, Extent grapheme, TracedText& result) const {
  const std::string_view bytes = grapheme.in(text.bytes());
  if (const auto whole = bytes.size() <= kLongestWholeGrapheme ? replacement(bytes) : std::nullopt) {
    result.append(*whole, text.origin(grapheme));
    return check_growth(result.size(), text.size());
  }
  for (const Character c : Characters(bytes)) {
    result.append(replacement(c.in(bytes)).value_or(c.in(bytes)), text.origin(grapheme.begin + c.begin));
    check_growth(result.size(), text.size());
  }
}

TracedText CharacterMap::apply(const TracedText& text) const {
  if (trie_.empty()) return text;
  TracedText result;
  size_t begin = 0;
  int32_t previous = 0, state = 0;
  for (const Character c : Characters(text.bytes())) {
    const auto code = static_cast<int32_t>(c.code);
    if (c.begin > 0 && utf8proc_grapheme_break_stateful(previous, code, &state)) {
      map_grapheme(text, {begin, c.begin}, result);
      begin = c.begin;
      state = 0;
    }
    previous = code;
  }
  map_grapheme(text, {begin, text.size()}, result);
  return result;
}

}  // namespace cotan::text
