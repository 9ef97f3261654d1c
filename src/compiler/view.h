// Strided views: how reshapes, transposes, broadcasts, slices and reversals read a buffer without copying it.
#pragma once

#include <optional>

#include "cotan/graph.h"

namespace cotan {

using Strides = std::array<int64_t, kMaxRank>;

/// Position p of `shape` is element `offset` + p . `strides` of a buffer. Strides may be zero or negative, and are zero
/// on axes of size 1.
struct View {
  Shape shape;
  Strides strides{};
  int64_t offset = 0;

  /// Whether the elements follow each other in row-major order, from `offset` on.
  bool is_contiguous() const;
  bool operator==(const View&) const = default;
};

View dense_view(const Shape& shape);

/// The same elements in the same order, with as few axes as possible.
View coalesced(const View& view);
/// The same elements in the same order under another shape, if strides can express that.
std::optional<View> reshaped(const View& view, const Shape& shape);
/// `shape` has the view's rank, and differs from the view's shape only where that is 1.
View broadcast(const View& view, const Shape& shape);
View sliced(const View& view, const Shape& shape, const Ints& start, const Ints& step);

/// The result of a node of class `View`, given its operand. Only a reshape can fail.
std::optional<View> view_through(const Node& node, const View& operand);

}  // namespace cotan
