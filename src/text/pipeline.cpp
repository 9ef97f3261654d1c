// A tokenizer's stages, put together.
#include "text/pipeline.h"

#include "text/checks.h"

namespace cotan::text {
namespace {

constexpr int32_t kFirst = FramePart::kFirstText, kSecond = FramePart::kSecondText;

/// Appends the added tokens of a text, and has `encode_between` append what lies between them.
void cut_at_added_tokens(const TokenFinder& finder, const TracedText& text, const TokenPolicy& policy, Tokens& tokens,
                         const std::function<void(Extent)>& encode_between) {
  const auto permits = [&](const AddedToken& added, Extent part) { return policy.permits(added, text, part); };
  size_t done = 0;
  for (const auto& [extent, token] : finder.find_all(text.bytes(), permits)) {
    if (done < extent.begin) encode_between({done, extent.begin});
    tokens.push_back(token);
    done = extent.end;
  }
  if (done < text.size()) encode_between({done, text.size()});
}

}  // namespace

Frames bert_frames(int32_t cls, int32_t sep) {
  return {.single = {{cls}, {kFirst}, {sep}}, .pair = {{cls}, {kFirst}, {sep}, {kSecond, 1}, {sep, 1}}};
}

Frames roberta_frames(int32_t cls, int32_t sep) {
  return {.single = {{cls}, {kFirst}, {sep}}, .pair = {{cls}, {kFirst}, {sep}, {sep}, {kSecond}, {sep}}};
}

Frames plain_frames(int32_t before, int32_t after) {
  Frames frames{.single = {{before}, {kFirst}, {after}},
                .pair = {{before}, {kFirst}, {after}, {before, 1}, {kSecond, 1}, {after, 1}}};
  for (auto* frame : {&frames.single, &frames.pair})
    std::erase_if(*frame, [](FramePart part) { return part.token == kNoToken; });
  return frames;
}

Pipeline::Pipeline(Stages stages)
    : stages_(std::move(stages)), added_(stages_.added.size()), normalized_added_(stages_.added.size()) {
  std::vector<AddedToken> raw, normalized;
  for (AddedToken added : stages_.added) {
    const auto taken = spelling(added.token);
    check_file(!taken || taken == added.content, "the token {} is both \"{}\" and the added \"{}\"", added.token,
               taken.value_or(""), added.content);
    added_.add(added.content, added.token);
    if (added.normalized) {
      added.content = normalize(stages_.normalizer, TracedText(added.content)).bytes();
      normalized_added_.add(added.content, added.token);
    }
    (added.normalized ? normalized : raw).push_back(std::move(added));
  }
  in_raw_text_ = TokenFinder(std::move(raw));
  in_normalized_text_ = TokenFinder(std::move(normalized));
  special_.resize(added_.size());
  for (const AddedToken& added : stages_.added) special_[added.token] = added.special;
  special_pieces_ = pieces_among([](const AddedToken& added) { return added.special; });
  check_tokens();
}

void Pipeline::check_tokens() const {
  check_file(size() > 0, "the vocabulary is empty");
  for (const auto* frame : {&stages_.frames.single, &stages_.frames.pair}) {
    for (const FramePart part : *frame) {
      check_file(part.token == kFirst || part.token == kSecond || spelling(part.token),
                 "the token {} goes round each text, but the vocabulary lacks it", part.token);
    }
  }
  for (const auto& [role, token] : stages_.roles)
    check_file(spelling(token).has_value(), "the {} token is {}, which the vocabulary lacks", role, token);
}

int32_t Pipeline::find(std::string_view spelling) const {
  const int32_t added = added_.find(spelling);
  return added != kNoToken ? added : stages_.vocabulary.find(spelling);
}

std::optional<std::string_view> Pipeline::spelling(int32_t token) const {
  const auto added = added_.spelling(token);
  return added ? added : stages_.vocabulary.spelling(token);
}

std::optional<std::string_view> Pipeline::piece(int32_t token) const {
  const auto normalized = normalized_added_.spelling(token);
  return normalized ? normalized : spelling(token);
}

std::vector<bool> Pipeline::pieces_among(const std::function<bool(const AddedToken&)>& is_barred) const {
  std::vector<bool> pieces(added_.size());
  for (const AddedToken& added : stages_.added)
    pieces[added.token] = is_barred(added) && count_characters(added.content) > 1;
  return pieces;
}

void Pipeline::visit_added_tokens(std::string_view text, const std::function<void(const AddedToken&)>& visit) const {
  const auto only_visit = [&](const AddedToken& added, Extent /*part*/) {
    visit(added);
    return false;
  };
  in_raw_text_.find_all(text, only_visit);
  in_normalized_text_.find_all(text, only_visit);
}

Tokens Pipeline::encode(const TracedText& text, const TokenPolicy& policy) const {
  const Pieces pieces(stages_.vocabulary, policy.barred_pieces);
  Tokens tokens;
  cut_at_added_tokens(in_raw_text_, text, policy, tokens, [&](Extent raw) {
    const TracedText normalized = normalize(stages_.normalizer, text.slice(raw));
    cut_at_added_tokens(in_normalized_text_, normalized, policy, tokens, [&](Extent plain) {
      const bool starts_input = raw.begin == 0 && plain.begin == 0;
      const Words words = pre_tokenize(stages_.pre_tokenizer, plain.in(normalized.bytes()), starts_input);
      std::visit([&](const auto& model) { append_tokens(model, pieces, words, tokens); }, stages_.model);
    });
  });
  return tokens;
}

Tokens Pipeline::encode(std::string_view text, bool parse_special_tokens) const {
  const std::vector<bool> none;
  const auto permits = [&](const AddedToken& added, const TracedText& /*text*/, Extent /*part*/) {
    return parse_special_tokens || !added.special;
  };
  return encode(TracedText(text), {permits, parse_special_tokens ? none : special_pieces_});
}

Tokenizer make_tokenizer(Stages stages, std::optional<std::string> chat_template) {
  if (chat_template == "") chat_template.reset();  // it would drop every message
  if (chat_template) require_utf8(*chat_template, "the chat template", ErrorKind::BadFile);
  auto pipeline = std::make_shared<const Pipeline>(std::move(stages));
  return Tokenizer(std::make_shared<const Tokenizer::State>(Tokenizer::State{pipeline, std::move(chat_template)}));
}

}  // namespace cotan::text
