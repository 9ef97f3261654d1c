// Which examples share a batch in each epoch.
#pragma once

#include "data/corpus.h"
#include "data/ladder.h"

namespace cotan::data {

/// How a batch's sequences become rows.
struct Layout {
  /// Packed sequences share so many. Others have a row each, and copies that do not count make up this number.
  int64_t rows = 0;
  Ladder ladder;
};
/// A row for each of so many examples, whatever their lengths.
Layout plain_layout(const Corpus& corpus, int64_t examples);

/// The row for each of these lengths, such that the fullest is short.
Ints pack(const Ints& lengths, int64_t rows);

/// Examples are known by their places in `members`, which are the corpus's numbers for them.
class BatchPlan {
 public:
  BatchPlan(const Corpus& corpus, const Ints& members, int64_t size);

  int64_t count() const { return std::ssize(batches_); }
  const Layout& layout() const { return layout_; }
  /// With no seed, padded texts come from the longest to the shortest, and pictures and numbers in their order.
  std::vector<Ints> epoch(std::optional<uint64_t> seed) const;

 private:
  struct Seat {
    int64_t batch, place;
  };

  void find_repeated_texts(const Corpus& corpus, const Ints& members);
  void seat_for_padding(const Ints& longest_first, int64_t size);
  void even_out_last_batch();
  void seat_for_packing(const Ints& longest_first, int64_t size);
  /// `rungs` has one for each batch.
  void form_circles(const Ints& rungs, const Ints& lengths);
  /// The lengths in some batches of shuffled epochs.
  std::vector<Ints> try_batches(const Ints& lengths) const;
  void lay_out_padded(const Corpus& corpus, const Ints& lengths);
  void lay_out_packed(const Ints& lengths);
  std::span<const uint64_t> repeated_texts_of(int64_t example) const;
  bool has_any(const Ints& batch, std::span<const uint64_t> texts, std::optional<int64_t> but_at) const;
  std::vector<Ints> reseated(uint64_t seed) const;

  std::vector<Ints> batches_;
  std::vector<std::vector<Seat>> circles_;  ///< An epoch's examples change seats only within these.
  Ints runs_;                               ///< The numbers of batches in a row that are alike in length.
  /// For pairs: the hashes of those of an example's texts that others have too.
  std::map<int64_t, std::vector<uint64_t>> repeated_texts_;
  Layout layout_;
};

}  // namespace cotan::data
