// Values that only repeat a vector, as a layer's scales and biases do.
#pragma once

#include <optional>

#include "compiler/view.h"

namespace cotan {

/// How the views that x comes through read what they start from. Nothing if strides cannot express that.
std::optional<View> view_of_source(const Value& x);

/// Whether the graph shows that x varies along no axis but `channel_axis`. Without one, it must not vary at all.
bool is_per_channel(const Value& x, std::optional<int> channel_axis);

/// The vector that such a value repeats, as a view of it. Without an axis it has one element.
Value channel_vector(const Value& x, std::optional<int> channel_axis);

}  // namespace cotan
