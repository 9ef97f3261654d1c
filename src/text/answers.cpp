// Finds an answer in a rendered conversation, by the origins of its bytes:
//
//   the prompt   ...Why?<|im_end|>\n<|im_start|>assistant\n
//   the whole    ...Why?<|im_end|>\n<|im_start|>assistant\n<think></think>Because.<|im_end|>\n
//                       |------------ opening -----------||------------- answer ------------|
//
// Only the opening has to agree, since some templates rewrite earlier turns once an answer follows.
#include "text/answers.h"

#include <functional>

#include "text/chat.h"
#include "text/checks.h"
#include "text/unicode.h"

namespace cotan::text {
namespace {

using Encode = std::function<Tokens(const TracedText&)>;

/// Nothing if a token would span the two texts.
std::optional<Tokens> tokens_beyond(const Encode& encode, TracedText before, const Tokens& known,
                                    const TracedText& text) {
  before.append(text);
  const Tokens all = encode(before);
  if (all.size() < known.size() || !std::equal(known.begin(), known.end(), all.begin())) return std::nullopt;
  return Tokens(all.begin() + std::ssize(known), all.end());
}

/// `known` are the tokens of `before`. They stand, since the model will be fed them without seeing what follows.
Tokens continuation(const Encode& encode, const TracedText& before, const Tokens& known, const TracedText& text) {
  if (auto tokens = tokens_beyond(encode, before, known, text)) return *std::move(tokens);
  // On its own the text might get the space that some tokenizers put first. Few tokens span a line's start.
  const TracedText line_end("\n");
  if (auto tokens = tokens_beyond(encode, line_end, encode(line_end), text)) return *std::move(tokens);
  return encode(text);
}

/// The template's own bytes that lie just before `end`.
Extent template_before(const TracedText& text, size_t end) {
  size_t begin = end;
  while (begin > 0 && text.origin(begin - 1) == kFromTemplate) --begin;
  return {begin, end};
}

Extent content_of(const TracedText& whole, Origin message) {
  Extent content{0, whole.size()};
  while (content.size() > 0 && whole.origin(content.begin) != message) ++content.begin;
  while (content.size() > 0 && whole.origin(content.end - 1) != message) --content.end;
  require(content.size() > 0, "the model's chat template leaves out the answer in message {}", message + 1);
  return content;
}

size_t start_of_answer(const TracedText& prompt, const TracedText& whole, Extent content) {
  const std::string_view opening = template_before(prompt, prompt.size()).in(prompt.bytes());
  const Extent lead = template_before(whole, content.begin);
  return lead.in(whole.bytes()).starts_with(opening) ? lead.begin + opening.size() : content.begin;
}

size_t end_of_answer(const Tokenizer& tokenizer, std::string_view whole, Extent content, const Tokens& end_tokens) {
  size_t end = kNowhere;
  for (const int32_t token : end_tokens) {
    const std::string spelling = tokenizer.spelling(token);
    if (const size_t at = whole.find(spelling, content.end); at != kNowhere) end = std::min(end, at + spelling.size());
  }
  return end != kNowhere ? end : std::max(content.end, skip_backward(whole, whole.size(), is_white_space));
}

}  // namespace

Exchange encode_exchange(const Tokenizer& tokenizer, const std::vector<Message>& messages, const Tokens& end_tokens) {
  const TracedText prompt = render_traced(tokenizer, {messages.begin(), messages.end() - 1}, {});
  const TracedText whole = render_traced(tokenizer, messages, {.add_generation_prompt = false});
  const Extent content = content_of(whole, static_cast<Origin>(messages.size() - 1));
  const TracedText answer = whole.slice(
      {start_of_answer(prompt, whole, content), end_of_answer(tokenizer, whole.bytes(), content, end_tokens)});

  const Encode encode = [&](const TracedText& text) { return encode_traced(tokenizer, text, messages); };
  Exchange exchange{.prompt = encode(prompt)};
  exchange.answer = continuation(encode, prompt, exchange.prompt, answer);
  if (exchange.answer.empty() || std::ranges::count(end_tokens, exchange.answer.back()) == 0)
    exchange.answer.push_back(end_tokens[0]);
  return exchange;
}

Tokens encode_after(const Tokenizer& tokenizer, std::string_view before, std::string_view text) {
  const Encode encode = [&](const TracedText& part) {
    return tokenizer.encode(part.bytes(), {.add_special_tokens = false});
  };
  const TracedText context(before);
  return continuation(encode, context, encode(context), TracedText(text));
}

}  // namespace cotan::text
