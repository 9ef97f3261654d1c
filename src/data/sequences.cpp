// Tokenizes rows, marks what is to be learnt, and cuts them to the limit.
#include "data/sequences.h"

#include "data/spelling.h"
#include "ir/fail.h"
#include "text/answers.h"
#include "text/chat.h"
#include "text/framing.h"

namespace cotan::data {
namespace {

bool starts_with(const Tokens& tokens, const Tokens& start) {
  return start.size() <= tokens.size() && std::equal(start.begin(), start.end(), tokens.begin());
}

/// The sequence so far must be the start of the prompt.
void append(text::Exchange exchange, Sequence& sequence) {
  require(!exchange.prompt.empty(), "the prompt has no tokens");
  sequence.tokens = std::move(exchange.prompt);
  sequence.labels.resize(sequence.tokens.size(), kIgnored);
  for (Tokens* list : {&sequence.tokens, &sequence.labels})
    list->insert(list->end(), exchange.answer.begin(), exchange.answer.end());
}

}  // namespace

Tokens end_tokens_of(const Pipeline& model) {
  const Tokenizer& tokenizer = *model.preprocessing().tokenizer;
  Tokens tokens = model.end_tokens();
  std::erase_if(tokens, [&](int32_t token) { return !tokenizer.state().pipeline->spelling(token); });
  std::ranges::stable_partition(tokens, [&](int32_t token) { return token == tokenizer.special("eos"); });
  return tokens;
}

TextEncoder::TextEncoder(const Corpus& corpus, const Pipeline& model)
    : tokenizer_(*corpus.preprocessing.tokenizer),
      limit_(corpus.length_limit()),
      lowers_case_(corpus.preprocessing.lowers_case),
      end_tokens_(corpus.teaches(Objective::NextToken) ? end_tokens_of(model) : Tokens()) {}

Encoded TextEncoder::input(std::vector<std::string> texts) const {
  for (std::string& each : texts) {
    if (lowers_case_) each = text::normalize({text::EachCharacter::Lowercase}, text::TracedText(each)).bytes();
  }
  auto [encoded, was_cut] = text::encode_within(tokenizer_, texts, limit_);
  require(!encoded.tokens.empty(), "the text has no tokens");
  if (texts.size() == 1) encoded.types.clear();
  return {{{std::move(encoded.tokens), std::move(encoded.types)}}, was_cut};
}

Encoded TextEncoder::text(std::string_view text) const {
  Sequence sequence{.tokens = tokenizer_.encode(text)};
  require(!sequence.tokens.empty(), "the text has no tokens");
  if (!end_tokens_.empty() && sequence.tokens.back() != end_token()) sequence.tokens.push_back(end_token());
  sequence.labels = sequence.tokens;
  sequence.labels[0] = kIgnored;
  return cut({std::move(sequence)});
}

Encoded TextEncoder::completion(const std::string& prompt, const std::string& answer) const {
  if (tokenizer_.chat_template()) return chat({{"user", prompt}, {"assistant", answer}});
  text::Exchange exchange{tokenizer_.encode(prompt), text::encode_after(tokenizer_, prompt, answer)};
  exchange.answer.push_back(end_token());
  Sequence sequence;
  append(std::move(exchange), sequence);
  return cut({std::move(sequence)});
}

Encoded TextEncoder::chat(const std::vector<Message>& messages, size_t first_taught) const {
  require(tokenizer_.chat_template().has_value(),
          "the model has no chat template, so give it rows of \"prompt\" and \"completion\", or of \"text\"");
  end_token();  // throws if there is none
  std::vector<Sequence> sequences;
  std::vector<Message> so_far;
  for (const Message& message : messages) {
    so_far.push_back(message);
    // Nobody asked for what the assistant says first.
    if (message.role != "assistant" || so_far.size() <= std::max<size_t>(first_taught, 1)) continue;
    require(!trimmed(message.content).empty(), "message {}, an answer of the assistant, is empty", so_far.size());
    text::Exchange exchange = text::encode_exchange(tokenizer_, so_far, end_tokens_);
    if (sequences.empty()) text::require_system_is_read(tokenizer_, {so_far.begin(), so_far.end() - 1}, {});
    const bool reaches_limit = std::ssize(exchange.prompt) >= limit_;
    if (sequences.empty() || !starts_with(exchange.prompt, sequences.back().tokens)) sequences.emplace_back();
    append(std::move(exchange), sequences.back());
    if (reaches_limit) break;
  }
  require(!sequences.empty(), "no message is an answer of the \"assistant\", so there is nothing to learn");
  return cut(std::move(sequences));
}

int32_t TextEncoder::end_token() const {
  require(!end_tokens_.empty(), "the model names no end token, so it could not learn where an answer stops");
  return end_tokens_[0];
}

Encoded TextEncoder::cut(std::vector<Sequence> sequences) const {
  Encoded result;
  for (Sequence& sequence : sequences) {
    if (std::ssize(sequence.tokens) > limit_) {
      result.was_cut = true;
      sequence.tokens.resize(limit_);
      sequence.labels.resize(limit_);
    }
    if (std::ranges::count(sequence.labels, kIgnored) < std::ssize(sequence.labels))
      result.sequences.push_back(std::move(sequence));
  }
  return result;
}

}  // namespace cotan::data
