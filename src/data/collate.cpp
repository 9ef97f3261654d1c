// Pads, packs and stacks examples. Two texts and some padding in a packed row, where the padding sees only itself:
//
//   input_ids      a  b  c  x  y  0  0
//   position_ids   0  1  2  0  1  0  0
//   labels         .  b  c  .  y  .  .
#include "data/collate.h"

#include <numeric>

namespace cotan::data {
namespace {

/// Each is i64 [rows, length].
struct TokenRows {
  Tensor tokens, mask, types, positions, labels;

  TokenRows(const Shape& shape, int32_t padding)
      : tokens(Tensor::full(shape, padding, DType::I64)),
        mask(Tensor::zeros(shape, DType::I64)),
        types(Tensor::zeros(shape, DType::I64)),
        positions(Tensor::zeros(shape, DType::I64)),
        labels(Tensor::full(shape, kIgnored, DType::I64)) {}

  void write(const Sequence& sequence, int64_t row, int64_t start, bool counts) const {
    const auto part_of = [&](const Tensor& all) {
      return all.mutable_data<int64_t>().subspan(row * all.shape()[1] + start, sequence.tokens.size());
    };
    std::ranges::copy(sequence.tokens, part_of(tokens).begin());
    std::ranges::fill(part_of(mask), 1);
    std::ranges::copy(sequence.types, part_of(types).begin());
    const std::span<int64_t> places = part_of(positions);
    std::iota(places.begin(), places.end(), 0);
    if (counts) std::ranges::copy(sequence.labels, part_of(labels).begin());
  }
};

/// Some encoders and heads find the padding by its token. To a decoder any will do, and its own may have no embedding.
int32_t padding_token(const Corpus& corpus) {
  const Tokenizer& tokenizer = *corpus.preprocessing.tokenizer;
  return corpus.teaches(Objective::NextToken) ? 0
                                              : tokenizer.special("pad").value_or(tokenizer.special("eos").value_or(0));
}

TokenRows arrange(const Corpus& corpus, const std::vector<const Sequence*>& sequences, const Layout& layout) {
  const int64_t count = std::ssize(sequences), rows = corpus.is_packed() ? layout.rows : std::max(layout.rows, count);
  Ints lengths, starts, filled(rows);
  for (const Sequence* sequence : sequences) lengths.push_back(std::ssize(sequence->tokens));
  const Ints row_of = pack(lengths, rows);
  for (int64_t text = 0; text < count; ++text) {
    starts.push_back(filled[row_of[text]]);
    filled[row_of[text]] += lengths[text];
  }

  const TokenRows arranged({rows, layout.ladder.rung_for(std::ranges::max(filled))}, padding_token(corpus));
  for (int64_t text = 0; text < count; ++text) arranged.write(*sequences[text], row_of[text], starts[text], true);
  // A row of nothing but padding could give NaN, which no weight of zero removes.
  for (int64_t row = count; row < rows; ++row) arranged.write(*sequences[0], row, 0, false);
  return arranged;
}

Feeds token_feeds(const Corpus& corpus, const std::vector<Example>& examples, const Layout& layout) {
  std::vector<const Sequence*> sequences;
  for (const Example& example : examples)
    for (const Sequence& sequence : example.sequences) sequences.push_back(&sequence);
  const TokenRows rows = arrange(corpus, sequences, layout);

  Feeds feeds;
  for (const InputSpec& input : corpus.inputs.all) {
    const auto feed = [&](const Tensor& values) { feeds.push_back({input.name, values.cast(input.dtype)}); };
    if (input.name == corpus.inputs.main.name) feed(rows.tokens);
    if (input.name == kMaskInput && !corpus.is_packed()) feed(rows.mask);
    if (input.name == kTypesInput && (!input.is_optional || !sequences[0]->types.empty())) feed(rows.types);
    if (input.name == kPositionsInput && (!input.is_optional || corpus.is_packed())) feed(rows.positions);
  }
  if (corpus.teaches(Objective::NextToken)) feeds.push_back({kLabels, rows.labels});
  return feeds;
}

Feeds value_feeds(const Corpus& corpus, const std::vector<Example>& examples) {
  Ints shape = examples[0].values.shape().to_vector();
  shape.insert(shape.begin(), std::ssize(examples));
  const Tensor stacked = Tensor::empty(shape);
  auto next = stacked.mutable_data<float>().begin();
  for (const Example& example : examples) next = std::ranges::copy(example.values.data<float>(), next).out;
  return {{corpus.inputs.main.name, stacked.cast(corpus.inputs.main.dtype)}};
}

}  // namespace

Feeds collate(const Corpus& corpus, const std::vector<Example>& examples, const Layout& layout) {
  const bool has_tokens = corpus.inputs.kind == ModelInputs::Kind::Tokens;
  Feeds feeds = has_tokens ? token_feeds(corpus, examples, layout) : value_feeds(corpus, examples);
  if (corpus.teaches(Objective::Classes)) {
    Ints labels(std::max<int64_t>(layout.rows, std::ssize(examples)), kIgnored);
    std::ranges::transform(examples, labels.begin(), &Example::label);
    feeds.push_back({kLabels, Tensor(labels, {std::ssize(labels)})});
  } else if (corpus.teaches(Objective::Numbers)) {
    std::vector<float> targets;
    for (const Example& example : examples)
      targets.insert(targets.end(), example.targets.begin(), example.targets.end());
    feeds.push_back({kLabels, Tensor(targets, {std::ssize(examples), std::ssize(examples[0].targets)})});
  }
  return feeds;
}

}  // namespace cotan::data
