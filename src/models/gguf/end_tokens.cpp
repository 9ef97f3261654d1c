// End tokens, from and to GGUF's metadata.
#include "models/gguf/end_tokens.h"

#include "formats/tensor_formats.h"

namespace cotan::models {
namespace {

constexpr const char* kEndKeys[] = {"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id",
                                    "tokenizer.ggml.eom_token_id"};
/// A model that fills in code ends with these too.
constexpr const char* kFillEndKeys[] = {"tokenizer.ggml.fim_pad_token_id", "tokenizer.ggml.fim_rep_token_id",
                                        "tokenizer.ggml.fim_sep_token_id"};

/// A converter keeps only one of a generation config's end tokens, so the others are known by their spelling.
constexpr std::string_view kEndSpellings[] = {
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>",         "<|endoftext|>",
    "<|end|>",    "<EOT>",      "<end_of_turn>",   "<end_of_utterance>", "<｜end▁of▁sentence｜>"};
/// Some vocabularies have these as ordinary text, such as the first as a tag of HTML.
constexpr std::string_view kControlEndSpellings[] = {"</s>", "<eos>"};
constexpr int32_t kControlType = 3;

bool contains(const auto& list, const auto& item) { return std::ranges::find(list, item) != std::ranges::end(list); }

Tokens spelled_end_tokens(const GgufMetadata& metadata) {
  constexpr const char *kTokensKey = "tokenizer.ggml.tokens", *kTypesKey = "tokenizer.ggml.token_type";
  if (!metadata.find(kTokensKey)) return {};
  const GgufValue::Texts& spellings = metadata.texts(kTokensKey);
  const std::vector<int32_t> types =
      metadata.find(kTypesKey) ? metadata.numbers(kTypesKey).to_vector<int32_t>() : std::vector<int32_t>();
  Tokens tokens;
  for (int32_t token = 0; token < std::ssize(spellings); ++token) {
    const std::string& spelling = spellings[token];
    if (!spelling.starts_with('<')) continue;
    const bool is_control = token < std::ssize(types) && types[token] == kControlType;
    if (contains(kEndSpellings, spelling) || (is_control && contains(kControlEndSpellings, spelling)))
      tokens.push_back(token);
  }
  return tokens;
}

}  // namespace

Tokens end_tokens_of(const GgufMetadata& metadata) {
  Tokens tokens = spelled_end_tokens(metadata);
  for (const auto& keys : {std::span(kEndKeys), std::span(kFillEndKeys)}) {
    for (const char* key : keys) {
      if (!metadata.find(key)) continue;
      const int64_t token = metadata.integer(key);
      if (token == -1 || token == UINT32_MAX) continue;  // either stands for none
      expect(token >= 0 && token <= INT32_MAX, "metadata \"{}\" is {}, which is no token", key, token);
      tokens.push_back(static_cast<int32_t>(token));
    }
  }
  std::ranges::sort(tokens);
  tokens.erase(std::ranges::unique(tokens).begin(), tokens.end());
  return tokens;
}

void add_end_tokens(GgufMetadata& metadata, const Tokens& tokens) {
  const Tokens known = end_tokens_of(metadata);
  for (const int32_t token : tokens) {
    if (contains(known, token)) continue;
    const auto* key = std::ranges::find_if(kEndKeys, [&](const char* each) { return !metadata.find(each); });
    if (key == std::end(kEndKeys))
      fail(ErrorKind::Unsupported, "GGUF has keys for {} end tokens, and none is left for {} (eos_token_id)",
           std::size(kEndKeys), token);
    metadata.set(*key, static_cast<uint32_t>(token));
  }
}

}  // namespace cotan::models
