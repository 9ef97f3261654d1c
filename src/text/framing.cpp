// Puts texts into their frames.
#include "text/framing.h"

#include "ir/fail.h"

namespace cotan::text {

EncodedPair put_in_frame(const std::vector<FramePart>& frame, const Tokens& first, const Tokens& second,
                         bool add_special_tokens) {
  EncodedPair result;
  for (const auto [token, type] : frame) {
    if (token == FramePart::kFirstText || token == FramePart::kSecondText) {
      const Tokens& text = token == FramePart::kFirstText ? first : second;
      result.tokens.insert(result.tokens.end(), text.begin(), text.end());
    } else if (add_special_tokens) {
      result.tokens.push_back(token);
    }
    result.types.resize(result.tokens.size(), type);
  }
  return result;
}

FittedInput encode_within(const Tokenizer& tokenizer, std::span<const std::string> texts, int64_t limit) {
  const Frames& frames = tokenizer.state().pipeline->stages().frames;
  const bool is_pair = texts.size() == 2;
  const std::vector<FramePart>& frame = is_pair ? frames.pair : frames.single;
  const int64_t room = limit - std::ranges::count_if(frame, [](FramePart part) { return part.token >= 0; });
  require(room >= std::ssize(texts), "{} tokens leave no room for text beside the {} special ones", limit,
          limit - room);

  const EncodeOptions bare{.add_special_tokens = false};
  Tokens first = tokenizer.encode(texts[0], bare), second = is_pair ? tokenizer.encode(texts[1], bare) : Tokens();
  const bool is_too_long = std::ssize(first) + std::ssize(second) > room;
  if (is_too_long) {
    const bool is_first_longer = first.size() > second.size();
    Tokens &longer = is_first_longer ? first : second, &shorter = is_first_longer ? second : first;
    shorter.resize(std::min<int64_t>(std::ssize(shorter), room / 2));
    longer.resize(room - std::ssize(shorter));
  }
  return {put_in_frame(frame, first, second, /*add_special_tokens=*/true), is_too_long};
}

Tokens opening_tokens(const Tokenizer& tokenizer) {
  Tokens tokens;
  for (const FramePart part : tokenizer.state().pipeline->stages().frames.single) {
    if (part.token == FramePart::kFirstText) break;
    tokens.push_back(part.token);
  }
  return tokens;
}

}  // namespace cotan::text
