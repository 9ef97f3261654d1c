// Tokens that are found whole in a text, before its words are.
#include "text/added_tokens.h"

#include "text/unicode.h"

namespace cotan::text {
namespace {

bool stands_alone(std::string_view text, Extent part) {
  return (part.begin == 0 || !is_word_character(character_before(text, part.begin).code)) &&
         (part.end == text.size() || !is_word_character(character_at(text, part.end).code));
}

}  // namespace

TokenFinder::TokenFinder(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  std::erase_if(tokens_, [](const AddedToken& token) { return token.content.empty(); });
  std::ranges::stable_sort(tokens_, {}, &AddedToken::content);
  const auto repeated = std::ranges::unique(tokens_, {}, &AddedToken::content);
  tokens_.erase(repeated.begin(), repeated.end());
  for (const AddedToken& token : tokens_) first_bytes_.set(static_cast<uint8_t>(token.content[0]));
}

const AddedToken* TokenFinder::longest_at(std::string_view text, size_t begin, const Permission& permits) const {
  const AddedToken* longest = nullptr;
  auto first = tokens_.begin(), last = tokens_.end();
  for (size_t depth = 0; first != last && begin + depth < text.size(); ++depth) {
    const auto byte_of = [&](const AddedToken& token) { return static_cast<uint8_t>(token.content[depth]); };
    const auto rest = std::ranges::equal_range(first, last, static_cast<uint8_t>(text[begin + depth]), {}, byte_of);
    first = rest.begin();
    last = rest.end();
    if (first == last || first->content.size() > depth + 1) continue;
    if (permits(*first, {begin, begin + depth + 1})) longest = &*first;
    ++first;
  }
  return longest;
}

std::vector<TokenFinder::Match> TokenFinder::find_all(std::string_view text, const Permission& permits) const {
  std::vector<Match> matches;
  size_t taken = 0;
  for (size_t at = 0; at < text.size();) {
    const AddedToken* added = first_bytes_[static_cast<uint8_t>(text[at])] ? longest_at(text, at, permits) : nullptr;
    if (!added) {
      ++at;
      continue;
    }
    Extent extent{at, at + added->content.size()};
    at = extent.end;
    if (added->single_word && !stands_alone(text, extent)) continue;
    if (added->lstrip && extent.begin > taken)
      extent.begin = taken + skip_backward(text.substr(taken), extent.begin - taken, is_white_space);
    if (added->rstrip) extent.end = skip_forward(text, std::max(extent.end, taken), is_white_space);
    matches.push_back({extent, added->token});
    taken = extent.end;
  }
  return matches;
}

}  // namespace cotan::text
