// Suppressing boxes that overlap better ones.
#include "ops/family.h"

namespace cotan {

Ops suppression_ops() {
  return {
      {.kind = OpKind::NonMaxSuppression, .name = "non_max_suppression"},
  };
}

}  // namespace cotan
