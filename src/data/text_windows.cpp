// The text is tokenized piece by piece, into one stream. Each window opens as any text does, and repeats the last token
// of the window before, from which its first label is predicted:
//
//   stream     a b c d e f g </s>
//   windows    <s> a b c d     <s> d e f g     <s> g </s>
//   labels      .  a b c d      .  . e f g      .  . </s>
#include "data/text_windows.h"

#include <numeric>

#include "data/columns.h"
#include "data/in_parallel.h"
#include "data/sequences.h"
#include "data/survey.h"
#include "ir/fail.h"
#include "text/answers.h"
#include "text/framing.h"

namespace cotan::data {
namespace {

// A model's context may be a thousand times this, and a batch has many windows.
constexpr int64_t kUsualWindow = 512;

/// The first space between two words, or else 0. Tokens span line ends, where the table's rows meet, but hardly this.
size_t first_seam(std::string_view row) {
  for (size_t at = 1; at + 1 < row.size(); ++at)
    if (row[at] == ' ' && is_ascii_letter(row[at - 1]) && is_ascii_letter(row[at + 1])) return at;
  return 0;
}

class Stream {
 public:
  Stream(Table text, Tokenizer tokenizer, Tokens ending)
      : text_(std::move(text)),
        tokenizer_(std::move(tokenizer)),
        ending_(std::move(ending)),
        starts_(text_.size() + 1) {
    std::vector<uint64_t> hashes(text_.size());
    in_parallel(text_.size(), [&](int64_t index) {
      const Tokens tokens = piece(index);
      starts_[index + 1] = std::ssize(tokens);
      hashes[index] = hash_of(tokens, index);
    });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    digest_ = std::accumulate(hashes.begin(), hashes.end(), uint64_t{0});
  }

  int64_t size() const { return starts_.back(); }
  uint64_t digest() const { return digest_; }
  std::string place(int64_t token) const { return text_.place(piece_at(token)); }

  void append_to(Tokens& tokens, int64_t begin, int64_t end) const {
    for (int64_t index = piece_at(begin); starts_[index] < end; ++index) {
      const Tokens all = piece(index);
      const int64_t start = starts_[index];
      tokens.insert(tokens.end(), all.begin() + std::max<int64_t>(begin - start, 0),
                    all.begin() + std::min<int64_t>(end - start, std::ssize(all)));
    }
  }

 private:
  int64_t piece_at(int64_t token) const { return std::ranges::upper_bound(starts_, token) - starts_.begin() - 1; }

  /// From the seam of this row to that of the next.
  Tokens piece(int64_t index) const {
    const bool is_last = index + 1 == text_.size();
    std::string text = text_.row(index)[0];
    if (index > 0) text.erase(0, first_seam(text));
    if (!is_last) {
      const std::string next = text_.row(index + 1)[0];
      text += next.substr(0, first_seam(next));
    }
    Tokens tokens = index == 0 ? tokenizer_.encode(text, {.add_special_tokens = false})
                               : text::encode_after(tokenizer_, "\n", text);
    if (is_last) tokens.insert(tokens.end(), ending_.begin(), ending_.end());
    return tokens;
  }

  Table text_;
  Tokenizer tokenizer_;
  Tokens ending_;
  Ints starts_;  ///< Of each piece in the stream, and its end.
  uint64_t digest_ = 0;
};

}  // namespace

void cut_into_windows(const Table& text, std::optional<int64_t> max_length, const Pipeline& model, Corpus& corpus) {
  const Tokenizer& tokenizer = *corpus.preprocessing.tokenizer;
  const Tokens opening = text::opening_tokens(tokenizer);
  const int64_t window =
      max_length.value_or(std::min(corpus.length_limit(), corpus.inputs.fixed_length().value_or(kUsualWindow)));
  const int64_t step = window - std::ssize(opening) - 1;
  require(step > 0, "a window of {} tokens leaves nothing to predict; raise max_length (--max-length)", window);
  Tokens ending = end_tokens_of(model);
  ending.resize(std::min<size_t>(ending.size(), 1));
  const auto stream = std::make_shared<const Stream>(text, tokenizer, ending);
  require(stream->size() > 1, "{} has too few tokens to learn from", text.path().string());

  for (int64_t begin = 0; begin + 1 < stream->size(); begin += step) {
    const int64_t length = std::ssize(opening) + std::min(step + 1, stream->size() - begin);
    corpus.facts.push_back({.key = corpus.facts.size(), .row = begin / step, .length = static_cast<int32_t>(length)});
  }
  corpus.place = [stream, step](int64_t row) { return stream->place(row * step); };
  corpus.read = [stream, step, opening](const Facts& facts, std::optional<uint64_t>) {
    Sequence sequence{.tokens = opening};
    stream->append_to(sequence.tokens, facts.row * step, std::min((facts.row + 1) * step + 1, stream->size()));
    sequence.labels = sequence.tokens;
    const bool repeats_token = facts.row > 0;
    std::fill_n(sequence.labels.begin(), std::max<size_t>(opening.size() + repeats_token, 1), kIgnored);
    return Example{.sequences = {std::move(sequence)}};
  };
  corpus.identity["tokens"] = fmt::format("{:016x}, in windows of {}", stream->digest(), window);
  settle_longest_row(model, corpus);
}

}  // namespace cotan::data
