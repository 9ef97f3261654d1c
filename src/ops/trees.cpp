// Ensembles of decision trees.
#include "ops/family.h"

namespace cotan {

Ops tree_ops() {
  return {
      {.kind = OpKind::TreeEnsemble, .name = "tree_ensemble"},
  };
}

}  // namespace cotan
