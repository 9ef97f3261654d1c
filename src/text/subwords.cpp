// The models that look pieces of a word up in the vocabulary: WordPiece, Unigram and WordLevel.
#include "text/subwords.h"

#include <algorithm>

#include "text/byte_level.h"
#include "text/checks.h"

namespace cotan::text {
namespace {

constexpr double kUnknownPenalty = 10;  // below the lowest score, as in SentencePiece

/// False if some part of the word has no token.
bool append_longest_pieces(const WordPiece& model, const Pieces& pieces, std::string_view word, Tokens& tokens) {
  std::string candidate;
  for (size_t begin = 0; begin < word.size();) {
    candidate = begin > 0 ? model.continuation : "";
    const size_t prefix = candidate.size();
    candidate += word.substr(begin, pieces.longest());
    int32_t token = kNoToken;
    for (; candidate.size() > prefix; candidate.pop_back()) {
      const size_t end = begin + candidate.size() - prefix;
      if (end == word.size() || !is_continuation(word[end])) token = pieces.find(candidate);
      if (token != kNoToken) break;
    }
    if (token == kNoToken) return false;
    tokens.push_back(token);
    begin += candidate.size() - prefix;
  }
  return true;
}

/// The last piece of the best spelling that ends at some byte.
struct Step {
  double score = 0;  ///< Of the whole spelling.
  size_t begin = kNowhere;
  int32_t token = kNoToken;
};

/// Viterbi's search.
void find_best_steps(const Unigram& model, const Pieces& pieces, std::string_view word, std::vector<Step>& best) {
  best.assign(word.size() + 1, {});
  for (const Character first : Characters(word)) {
    const auto offer = [&](size_t end, int32_t token, double score) {
      score += best[first.begin].score;
      if (best[end].begin == kNowhere || score > best[end].score) best[end] = {score, first.begin, token};
    };
    for (size_t end = first.end; end == first.end || end - first.begin <= pieces.longest();) {
      const int32_t token = pieces.find(Extent{first.begin, end}.in(word));
      if (token != kNoToken) offer(end, token, model.scores[token]);
      if (token == kNoToken && end == first.end) offer(end, kNoToken, model.lowest_score - kUnknownPenalty);
      if (end == word.size()) break;
      end = character_at(word, end).end;
    }
  }
}

/// Walks the steps from the end. A run of unknown characters counts as one.
void append_best_steps(const Fallback& fallback, std::string_view word, const std::vector<Step>& best, Tokens& tokens) {
  const auto is_unknown = [&](size_t end) {
    return best[end].token == kNoToken || best[end].token == fallback.unknown;
  };
  const size_t first = tokens.size();
  for (size_t end = word.size(), begin = 0; end > 0; end = begin) {
    begin = best[end].begin;
    if (!is_unknown(end)) {
      tokens.push_back(best[end].token);
      continue;
    }
    while (begin > 0 && is_unknown(begin)) begin = best[begin].begin;
    const std::string_view run = Extent{begin, end}.in(word);
    if (fallback.has_bytes(run)) {
      for (size_t i = run.size(); i-- > 0;) tokens.push_back(fallback.bytes[static_cast<uint8_t>(run[i])]);
    } else {
      tokens.push_back(fallback.unknown_for(run));
    }
  }
  std::reverse(tokens.data() + first, tokens.data() + tokens.size());
}

}  // namespace

void Fallback::use_bytes(const Vocabulary& vocabulary) {
  bytes.clear();
  for (int byte = 0; byte < 256; ++byte) bytes.push_back(vocabulary.find(byte_token(byte)));
}

bool Fallback::has_bytes(std::string_view text) const {
  return !bytes.empty() && std::ranges::all_of(text, [&](uint8_t byte) { return bytes[byte] != kNoToken; });
}

int32_t Fallback::unknown_for(std::string_view text) const {
  require(unknown != kNoToken, "the tokenizer has no token for \"{}\", and none for unknown text", text);
  return unknown;
}

void Unigram::set_scores(std::vector<double> all) {
  check_file(!all.empty(), "the vocabulary is empty");
  scores = std::move(all);
  lowest_score = std::ranges::min(scores);
}

void append_tokens(const WordPiece& model, const Pieces& pieces, const Words& words, Tokens& tokens) {
  for (const Extent extent : words.words) {
    const std::string_view word = extent.in(words.text);
    const size_t first = tokens.size();
    const bool is_short = static_cast<int64_t>(count_characters(word)) <= model.most_characters;
    if (is_short && append_longest_pieces(model, pieces, word, tokens)) continue;
    tokens.resize(first);
    tokens.push_back(model.fallback.unknown_for(word));
  }
}

void append_tokens(const Unigram& model, const Pieces& pieces, const Words& words, Tokens& tokens) {
  std::vector<Step> best;
  for (const Extent word : words.words) {
    find_best_steps(model, pieces, word.in(words.text), best);
    append_best_steps(model.fallback, word.in(words.text), best, tokens);
  }
}

void append_tokens(const WordLevel& model, const Pieces& pieces, const Words& words, Tokens& tokens) {
  for (const Extent word : words.words) {
    const int32_t token = pieces.find(word.in(words.text));
    tokens.push_back(token != kNoToken ? token : model.fallback.unknown_for(word.in(words.text)));
  }
}

}  // namespace cotan::text
