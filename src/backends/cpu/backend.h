// The CPU backend.
#pragma once

#include "compiler/backend.h"

namespace cotan {

const Backend& cpu_backend();

}  // namespace cotan
