// Finding out which sizes a model accepts. A file says nothing of that, or of how its axes depend on each other.
#pragma once

#include "formats/onnx/export/samples.h"

namespace cotan::onnx {

/// Axes that can change together, each by the same amount. It is one axis, unless the model ties several to each other,
/// as it does a mask's length to that of the tokens.
struct Move {
  std::vector<size_t> axes;
  int64_t unit = 1;  ///< The least change that the model accepts.

  /// The size of its shortest axis.
  int64_t length_at(const Point& sizes) const;
  Point with_length(Point sizes, int64_t length) const;
};

struct Domain {
  /// Where the model allows it, the sizes are small, unlike each other, and large enough that no axis shrinks to 1.
  Sample base;
  std::vector<Move> moves;

  bool can_vary(size_t axis) const;
};

/// Nothing if no sizes are found. `known` are shapes that some of the inputs have been seen to have.
std::optional<Domain> find_domain(Sampler& sampler, const AcceptedShapes::Shapes& known);

}  // namespace cotan::onnx
