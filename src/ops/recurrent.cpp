// Recurrent layers.
#include "ops/family.h"

namespace cotan {

Ops recurrent_ops() {
  return {
      {.kind = OpKind::Recurrent, .name = "recurrent"},
      {.kind = OpKind::RecurrentBackward, .name = "recurrent_backward"},
  };
}

}  // namespace cotan
