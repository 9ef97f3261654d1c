// The oracle: it decomposes everything and calls the primitives' plain evaluations.
#pragma once

#include "compiler/backend.h"

namespace cotan {

const Backend& reference_backend();

}  // namespace cotan
