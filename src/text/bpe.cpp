// Byte-pair encoding, in n log n time: a word is a linked list of symbols, and a heap holds the merges on offer.
#include <algorithm>
#include <bit>

#include "text/checks.h"
#include "text/subwords.h"

namespace cotan::text {
namespace {

constexpr int32_t kNoSymbol = -1;

/// An integer that falls as the score rises.
uint32_t rank_of(float score) {
  const auto bits = std::bit_cast<uint32_t>(score + 0.0F);  // which makes the two zeros one
  return bits >> 31 ? bits : 0x7FFFFFFF - bits;
}

class Merger {
 public:
  Merger(const Bpe& model, const Pieces& pieces) : model_(model), pieces_(pieces) {}

  void encode(std::string_view word, Tokens& tokens) {
    if (const int32_t whole = model_.ignores_merges ? pieces_.find(word) : kNoToken; whole != kNoToken)
      return tokens.push_back(whole);
    word_ = word;
    add_characters();
    merge_all();
    for (const Symbol& symbol : symbols_)
      if (symbol.token != kNoToken) tokens.push_back(symbol.token);
  }

 private:
  struct Symbol {
    int32_t token;  ///< None once it has merged into the one before.
    int32_t previous, next;
    uint32_t end;  ///< In the word.
  };
  struct Offer {
    uint32_t rank;
    int32_t left;  ///< A symbol.
    int32_t result;
    /// For a heap, which gives the greatest first.
    bool operator<(const Offer& other) const { return rank != other.rank ? rank > other.rank : left > other.left; }
  };

  void add_symbol(int32_t token, size_t end) {
    const auto index = static_cast<int32_t>(symbols_.size());
    symbols_.push_back({.token = token, .previous = index - 1, .next = index + 1, .end = static_cast<uint32_t>(end)});
  }

  std::string_view spelling_of(Character c) {
    if (model_.continuation.empty() && model_.ending.empty()) return c.in(word_);
    affixed_ = c.begin > 0 ? model_.continuation : "";
    affixed_ += c.in(word_);
    if (c.end == word_.size()) affixed_ += model_.ending;
    return affixed_;
  }

  void add_characters() {
    const Fallback& fallback = model_.fallback;
    symbols_.clear();
    bool follows_unknown = false;
    for (const Character c : Characters(word_)) {
      const std::string_view spelling = spelling_of(c);
      const int32_t token = pieces_.find(spelling);
      const bool is_unknown = token == kNoToken && !fallback.has_bytes(spelling);
      if (token != kNoToken) {
        add_symbol(token, c.end);
      } else if (!is_unknown) {
        for (const uint8_t byte : spelling) add_symbol(fallback.bytes[byte], c.end);
      } else if (follows_unknown && model_.fuses_unknown && fallback.unknown != kNoToken) {
        symbols_.back().end = c.end;
      } else if (fallback.unknown != kNoToken) {
        add_symbol(fallback.unknown, c.end);
      }
      follows_unknown = is_unknown;
    }
    if (!symbols_.empty()) symbols_.back().next = kNoSymbol;
  }

  /// Of a symbol and the next.
  Offer offer_at(int32_t index) const {
    const Offer none{.result = kNoToken};
    if (index == kNoSymbol || symbols_[index].token == kNoToken || symbols_[index].next == kNoSymbol) return none;
    const Symbol &left = symbols_[index], &right = symbols_[left.next];
    if (model_.scores.empty()) {
      const Merge& merge = model_.merges.find(left.token, right.token);
      return pieces_.allows(merge.result) ? Offer{merge.rank, index, merge.result} : none;
    }
    const size_t begin = left.previous == kNoSymbol ? 0 : symbols_[left.previous].end;
    const bool is_amid_character = begin == left.end || left.end == right.end ||
                                   (right.next != kNoSymbol && symbols_[right.next].end == right.end);
    const int32_t result = is_amid_character ? kNoToken : pieces_.find(Extent{begin, right.end}.in(word_));
    return result == kNoToken ? none : Offer{rank_of(model_.scores[result]), index, result};
  }

  void add_offer(int32_t index) {
    const Offer offer = offer_at(index);
    if (offer.result == kNoToken) return;
    heap_.push_back(offer);
    std::push_heap(heap_.begin(), heap_.end());
  }

  void merge_all() {
    for (int32_t index = 0; index + 1 < std::ssize(symbols_); ++index) add_offer(index);
    while (!heap_.empty()) {
      std::pop_heap(heap_.begin(), heap_.end());
      const Offer offer = heap_.back();
      heap_.pop_back();
      if (offer_at(offer.left).result != offer.result) continue;  // one of the two has merged since

      Symbol &left = symbols_[offer.left], &right = symbols_[left.next];
      left = {.token = offer.result, .previous = left.previous, .next = right.next, .end = right.end};
      right.token = kNoToken;
      if (left.next != kNoSymbol) symbols_[left.next].previous = offer.left;
      add_offer(left.previous);
      add_offer(offer.left);
    }
  }

  const Bpe& model_;
  const Pieces& pieces_;
  std::string_view word_;
  std::string affixed_;
  std::vector<Symbol> symbols_;
  std::vector<Offer> heap_;
};

}  // namespace

MergeTable::MergeTable(size_t capacity) : multiplier_(hash_seed() | 1) {
  check_supported(capacity <= kMostTokens, "{} merges are past the limit of {}", capacity, kMostTokens);
  slots_.resize(std::bit_ceil(capacity + capacity / 2 + 1));
}

size_t MergeTable::slot_of(int32_t left, int32_t right) const {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  const uint64_t product = (static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right)) * multiplier_;
  for (size_t slot = (product ^ product >> 32) * kGoldenRatio >> 32;; ++slot) {
    slot &= slots_.size() - 1;
    const Merge& merge = slots_[slot];
    if (merge.result == kNoToken || (merge.left == left && merge.right == right)) return slot;
  }
}

void MergeTable::add(std::string_view left, std::string_view right, const Vocabulary& vocabulary,
                     std::string_view continuation) {
  const auto token_of = [&](std::string_view spelling) {
    const int32_t token = vocabulary.find(spelling);
    check_file(token != kNoToken, "the merge of \"{}\" and \"{}\" needs \"{}\", which the vocabulary lacks", left,
               right, spelling);
    return token;
  };
  std::string joined(left);
  joined += right.substr(right.starts_with(continuation) ? continuation.size() : 0);
  const Merge merge{.left = token_of(left), .right = token_of(right), .result = token_of(joined), .rank = count_++};
  slots_[slot_of(merge.left, merge.right)] = merge;
}

void MergeTable::add_line(std::string_view line, const Vocabulary& vocabulary, std::string_view continuation) {
  const size_t space = line.find(' ', 1);
  check_file(space != kNowhere, "the merge \"{}\" is not two tokens with a space between", line);
  add(line.substr(0, space), line.substr(space + 1), vocabulary, continuation);
}

std::vector<Merge> MergeTable::by_rank() const {
  std::vector<Merge> merges(count_);
  for (const Merge& merge : slots_)
    if (merge.result != kNoToken) merges[merge.rank] = merge;
  std::erase_if(merges, [](const Merge& merge) { return merge.result == kNoToken; });
  return merges;
}

void append_tokens(const Bpe& model, const Pieces& pieces, const Words& words, Tokens& tokens) {
  constexpr size_t kLongestWord = 1 << 26;  // the symbols are counted in 32 bits
  Merger merger(model, pieces);
  for (const Extent word : words.words) {
    check_supported(word.size() <= kLongestWord, "a word of {} bytes is past the limit of {}", word.size(),
                    kLongestWord);
    merger.encode(word.in(words.text), tokens);
  }
}

}  // namespace cotan::text
