// Made-up answers for a builder that asks about computed data when there is none.
#pragma once

#include "transforms/staging.h"

namespace cotan {

/// A count is the most that it can be. Any other value is all ones, or without `guesses_values` is refused.
Staging guessing(bool guesses_values, std::function<void()> on_guess);

}  // namespace cotan
