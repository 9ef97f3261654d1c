// Whether a graph can be run on parts of a batch, and how the parts' results then make those of the whole.
#pragma once

#include "cotan/graph.h"

namespace cotan {

/// A builder's graph for some number of rows, two or more. A row is whatever must stay together.
struct GraphOfRows {
  const Graph& graph;
  int64_t rows;
};

/// How one output of the whole batch follows from its parts.
struct Assembly {
  /// Above 0, each element belongs to one row, and neighbouring rows are this many elements apart.
  int64_t row_stride = 0;
  /// Otherwise it is the sum of the parts, each times its share of the rows to this power: 0 for a sum, 1 for a mean.
  int share_power = 0;

  bool operator==(const Assembly&) const = default;
};

struct RowOptions {
  bool ignore_batch_norm = false;
};

/// An entry for each output, or nothing unless the parts are sure to give the whole batch's result.
///
/// The rows are the first axis of the inputs whose shapes differ between the two graphs. They are followed through the
/// ops, and nothing but a sum may join them. Comparing the graphs shows what the builder did with the number of rows
/// itself, such as dividing by it. Neither may be simplified, since what gets folded depends on the sizes.
std::optional<std::vector<Assembly>> find_assemblies(const GraphOfRows& whole, const GraphOfRows& other,
                                                     RowOptions options = {});

}  // namespace cotan
