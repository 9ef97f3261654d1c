// What llama.cpp means by the names and numbers in a GGUF file's tokenizer.
#pragma once

#include "text/pipeline.h"

namespace cotan::text {

enum class TokenType : int32_t { Normal = 1, Unknown, Control, UserDefined, Unused, Byte };

inline constexpr std::pair<const char*, const char*> kRoleKeys[] = {
    {"bos", "tokenizer.ggml.bos_token_id"},     {"eos", "tokenizer.ggml.eos_token_id"},
    {"unk", "tokenizer.ggml.unknown_token_id"}, {"sep", "tokenizer.ggml.seperator_token_id"},  // sic
    {"pad", "tokenizer.ggml.padding_token_id"}, {"mask", "tokenizer.ggml.mask_token_id"}};

/// GGUF has no place for the flags of added tokens. This key of our own lists pairs of a token and its flags.
inline constexpr const char* kFlagsKey = "tokenizer.cotan.added_token_flags";
/// From the lowest bit up.
inline constexpr bool AddedToken::* kFlagBits[] = {&AddedToken::lstrip, &AddedToken::rstrip, &AddedToken::single_word,
                                                   &AddedToken::normalized};

/// A file does not hold the regular expressions of a byte-level tokenizer. It names them, in `tokenizer.ggml.pre`.
struct NamedSplitter {
  std::vector<std::string_view> names;  ///< The first is the one to write.
  std::vector<std::string_view> patterns;
  bool ignores_merges = false;
  bool adds_bos = false;  ///< Unless the file says.
  bool composes = false;  ///< To NFC, likewise.
};

inline const std::vector<NamedSplitter>& named_splitters() {
  constexpr std::string_view kLlama3 = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
                                       R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  constexpr std::string_view kQwen2 = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
                                      R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  constexpr std::string_view kTekken =
      R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
      R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
      R"(|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  constexpr std::string_view kGpt4o =
      R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
      R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
      R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  static const std::vector<NamedSplitter> splitters{
      {.names = {"gpt-2", "phi-2", "roberta-bpe"}, .patterns = {kGpt2Words}},
      {.names = {"smollm", "starcoder", "refact"}, .patterns = {kEachDigit, kGpt2Words}},
      {.names = {"llama-bpe", "llama3", "llama-v3"}, .patterns = {kLlama3}, .ignores_merges = true, .adds_bos = true},
      {.names = {"dbrx", "smaug-bpe"}, .patterns = {kLlama3}},
      {.names = {"qwen2", "deepseek-r1-qwen"}, .patterns = {kQwen2}, .composes = true},
      {.names = {"tekken"}, .patterns = {kTekken}, .ignores_merges = true, .adds_bos = true},
      {.names = {"gpt-4o"}, .patterns = {kGpt4o}},
      {.names = {"default"}, .patterns = {R"([\p{P}$+<=>^~|]+)", kGpt2Words, R"(\p{N}+)", "[0-9]{3}"}},
  };
  return splitters;
}

}  // namespace cotan::text
