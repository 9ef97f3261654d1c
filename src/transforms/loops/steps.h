// Random numbers that differ from step to step of the loops that are being built.
#pragma once

#include "cotan/graph.h"

namespace cotan {

/// The key with the number of the current step of each such loop folded in. Outside all loops it is the key itself.
Value with_steps_folded_in(Value key);

}  // namespace cotan
