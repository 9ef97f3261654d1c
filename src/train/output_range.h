// What values a model's output can take, whatever its layers compute: whether they are probabilities, and over what.
#pragma once

#include "cotan/graph.h"

namespace cotan {

struct OutputRange {
  enum Kind {
    Free,         ///< Logits.
    Probability,  ///< From 0 to `scale`.
    Logarithm,    ///< Of a probability.
  };
  Kind kind = Free;
  double scale = 1;                   ///< 100 for percentages.
  std::optional<int64_t> class_axis;  ///< The probabilities along it always have one sum.
  bool adds_up_to_one = false;
};

/// No list of patterns could cover the arithmetic that people put after a softmax. So this cuts off the part of the
/// graph that follows the last layers, runs it on extreme values in place of theirs, and looks at what comes out.
OutputRange range_of(const Value& output);

}  // namespace cotan
