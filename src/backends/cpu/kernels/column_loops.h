// The inner loops of the factorisations that are not blocked.
#pragma once

#include "ops/host_matrices.h"

namespace cotan::cpu {

/// For the active instruction set.
ColumnLoops column_loops();

}  // namespace cotan::cpu
