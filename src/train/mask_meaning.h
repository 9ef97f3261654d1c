// Reading from a graph what a mask marks. Some are true for real positions, some for padding, and some are added.
#pragma once

#include "cotan/graph.h"

namespace cotan {

/// What the elements other than 0 stand for.
enum class MaskMeaning { Real, Padding };

/// Nothing if the graph does not use the value as a mask, or uses it both ways.
std::optional<MaskMeaning> mask_meaning(const Value& mask);

/// The same for floats that nothing else suggests to be a mask, so they must meet other data and feed no layer.
std::optional<MaskMeaning> unnamed_mask_meaning(const Value& mask);

}  // namespace cotan
