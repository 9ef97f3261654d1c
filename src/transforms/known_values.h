// Values that a builder needs as numbers: what it costs to know one, and results whose length is such a value.
#pragma once

#include "cotan/graph.h"

namespace cotan {

/// What `known_value` would take, from least to most.
enum class Knowledge {
  Free,       ///< It follows from constants, from shapes, and from what is known already.
  Signature,  ///< It follows from inputs that hold sizes or flags, whose values would join the signature.
  Computed,   ///< It follows from data, a parameter, a loop's placeholder or much work. Knowing it ends a stage.
};
/// This computes nothing, and changes nothing.
Knowledge knowledge_of(const Value& value);

/// A result with room for the most that it can hold, along its first axis.
struct Padded {
  Value entries;  ///< Integers.
  Value count;    ///< An integer scalar: how many of them are real.
};
struct Counted {
  Value entries;  ///< Those of the very run that gave the count, however the graph is transformed.
  int64_t count;
};
/// As `known_value` of the count, but the values of the inputs behind it stay out of the signature.
Counted counted(const Padded& padded);
/// The real entries alone.
Value without_padding(const Padded& padded);
/// Tells that an equal result is about to be counted, so that the next stage can find this count along with its own.
void foresee(const Padded& padded);

}  // namespace cotan
