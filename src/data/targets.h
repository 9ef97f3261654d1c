// What a table's targets are, and its cells as the classes and numbers that a model sees.
#pragma once

#include "data/columns.h"

namespace cotan::data {

using Cells = std::vector<std::string>;

/// Some columns of numbers, as the model sees them.
class Standardiser {
 public:
  /// The statistics are the model's `own` where they apply, and none for evaluation. Otherwise they are measured.
  Standardiser(Table table, std::vector<size_t> columns, const std::vector<NumberColumn>& own, bool is_for_evaluation);

  const std::vector<NumberColumn>& statistics() const { return statistics_; }
  std::vector<float> read(const Cells& cells, int64_t row) const;

 private:
  void measure();

  Table table_;
  std::vector<size_t> columns_;
  std::vector<NumberColumn> statistics_;
};

/// Fills in an example's label or targets.
using TargetReader = std::function<void(const Cells& cells, int64_t row, Example& example)>;

/// Settles the corpus's objective, with its labels or statistics. Words are classes. Numbers are numbers, unless they
/// are the model's labels or plainly codes: two whole numbers, or all from -1, 0 or 1 up, with two rows or more for
/// each on average.
TargetReader settle_targets(const Table& table, const std::vector<size_t>& columns, std::optional<Objective> wanted,
                            Corpus& corpus);

}  // namespace cotan::data
