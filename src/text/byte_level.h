// The two ways in which vocabularies spell bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace cotan::text {

// GPT-2's alphabet has a visible character for each byte, such as "Ġ" for a space.

void append_in_alphabet(std::string_view bytes, std::string& spelling);
/// Nothing if the spelling has a character from outside the alphabet.
std::optional<std::string> bytes_from_alphabet(std::string_view spelling);

// SentencePiece has tokens such as "<0x0A>", for the characters that have none.

std::string byte_token(uint8_t byte);
std::optional<uint8_t> byte_of_token(std::string_view spelling);

}  // namespace cotan::text
