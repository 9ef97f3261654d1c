// Values that only repeat a vector, as a layer's scales and biases do.
#pragma once

#include <optional>

#include "cotan/graph.h"

namespace cotan {

/// Whether the graph shows that x varies along no axis but `channel_axis`. Without one, it must not vary at all.
bool is_per_channel(const Value& x, std::optional<int> channel_axis);

/// The vector that such a value repeats, as a view of it. Without an axis it has one element.
Value channel_vector(const Value& x, std::optional<int> channel_axis);

}  // namespace cotan
