// The search along a line for a point that meets the strong Wolfe conditions.
#pragma once

#include "fitting/objective.h"

namespace cotan::fitting {

/// Tries `from.x + direction` first, and backs away from NaN and infinities. If no point is both low and level enough
/// it gives the lowest, and if none is lower than `from`, nothing.
std::optional<Point> search_line(Objective& objective, const Point& from, const Vector& direction);

}  // namespace cotan::fitting
