// A run's losses as a chart for the terminal.
#pragma once

#include "verb.h"

namespace cotan::cli {

/// The lines of a bar chart, whose columns are means of neighbouring steps. Losses that are not finite are left out.
Strings draw_curve(const std::vector<double>& losses, int64_t first_step = 1);

}  // namespace cotan::cli
